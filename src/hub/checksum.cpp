#include "hub/checksum.h"

#include <fmt/format.h>
#include <openssl/sha.h>

#include <array>

#include "core/portable.h"
#include "core/text.h"
#include "platform/random_access_file.h"

namespace lmsmith::hub {
namespace {

template <size_t kBytes, class State>
std::string digest(int (*begin)(State*), int (*add)(State*, const void*, size_t), int (*end)(unsigned char*, State*),
                   std::string chunk, const RandomAccessFile& file) {
  State state;
  begin(&state);
  add(&state, chunk.data(), chunk.size());
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kMiB) {
    chunk.resize(std::min(kMiB, size - offset));
    file.read_at(offset, chunk.data(), std::ssize(chunk));
    add(&state, chunk.data(), chunk.size());
  }
  std::array<unsigned char, kBytes> bytes{};
  end(bytes.data(), &state);
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

}  // namespace

bool matches_etag(const RandomAccessFile& file, std::string_view etag) {
  const std::string hash = lower_case(etag);
  if (hash.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  if (hash.size() / 2 == SHA256_DIGEST_LENGTH)
    return hash == digest<SHA256_DIGEST_LENGTH>(SHA256_Init, SHA256_Update, SHA256_Final, "", file);
  const std::string git_header = fmt::format("blob {}{}", file.size(), '\0');
  return hash.size() / 2 != SHA_DIGEST_LENGTH ||
         hash == digest<SHA_DIGEST_LENGTH>(SHA1_Init, SHA1_Update, SHA1_Final, git_header, file);
}

}  // namespace lmsmith::hub
