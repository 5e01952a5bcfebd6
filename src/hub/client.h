// Asking the hub for a file. All retries, redirects and checksums are here, so that a request either gives the truth or
// throws.
#pragma once

#include <optional>
#include <string>

#include "core/error.h"
#include "hub/http.h"

namespace lmsmith {
class RandomAccessFile;
}

namespace lmsmith::hub {

// Nobody answers at the hub's address.
struct Unreachable : Error {
  using Error::Error;
};

// The hub will not show the repository to this user.
struct Denied : InputError {
  using InputError::InputError;
};

// Names from users and servers become paths and URLs, so they must be plain.
bool is_word(std::string_view text);

struct FileAddress {
  std::string repository, revision, file;
  std::string url;  // of something other than the file itself, such as a listing
};

struct RemoteFile {
  bool exists = false;
  bool never_will = false;  // the hub said in so many words that this commit has no such file
  std::string commit;       // may be empty for a file that does not exist
  std::string etag;
  int64_t size = -1;  // if unknown
};

class Client {
 public:
  RemoteFile look_up(const FileAddress& address);
  // Carries on from what `partial` holds, until it is the whole file and matches the ETag.
  void download(const FileAddress& address, const RemoteFile& remote, RandomAccessFile& partial);
  // The size of every file in and below the folder `address.file`, by its path in the repository.
  std::map<std::string, int64_t> list(FileAddress address);

 private:
  Response send(const FileAddress& address, int64_t from, const BodySink* sink);
  Response head(const FileAddress& address);
  bool strips_error_codes(FileAddress address);
  [[noreturn]] void give_up(const FileAddress& address, const Response& response) const;

  std::optional<std::string> token_;  // read on the first request
  std::optional<bool> strips_error_codes_;
};

}  // namespace lmsmith::hub
