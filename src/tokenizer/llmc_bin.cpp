// After the header, each token is a length byte and that many bytes.
#include "tokenizer/llmc_bin.h"

#include "core/fail.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

// GPT-2's ids are in order of rank, so the merge that makes a token is the last of those that encode its bytes.
std::vector<Merge> recover_gpt2_merges(const std::vector<std::string>& pieces) {
  std::unordered_map<std::string, Token> earlier;
  std::vector<Merge> merges;
  for (Token id = 0; id < kGpt2EndOfText; ++id) {
    std::vector<Token> parts;
    for (const char byte : pieces[id]) parts.push_back(id < 256 ? id : earlier.at({byte}));
    while (parts.size() > 2) {
      std::pair<Token, ptrdiff_t> first{id, 0};
      for (ptrdiff_t i = 0; i + 1 < std::ssize(parts); ++i) {
        const auto joined = earlier.find(pieces[parts[i]] + pieces[parts[i + 1]]);
        if (joined != earlier.end()) first = std::min(first, {joined->second, i});
      }
      parts[first.second] = first.first;
      parts.erase(parts.begin() + first.second + 1);
    }
    if (parts.size() == 2) merges.push_back({parts[0], parts[1], id});
    earlier[pieces[id]] = id;
  }
  return merges;
}

}  // namespace

Tokenizer parse_llmc_tokenizer(std::string_view bytes, const std::string& name) {
  if (std::ssize(bytes) < BinHeader::kBytes)
    refuse("{} is truncated at byte {}, inside its header; copy it again", name, bytes.size());
  const BinHeader header = BinHeader::peek(bytes);
  if (header.version != 1 && header.version != 2)
    refuse("{} is an llm.c tokenizer of version {}; only versions 1 and 2 are read", name, header.version);
  const int64_t size = header.values[0];
  const Token end_of_text = header.version == 1 ? kGpt2EndOfText : header.values[1];
  if (size < 1 || size > kMaxVocabulary || end_of_text < 0 || end_of_text >= size)
    refuse("{} claims {} tokens with the end of text at {}; it is damaged, so copy it again", name, size, end_of_text);

  Vocabulary vocabulary;
  size_t at = BinHeader::kBytes;
  for (int64_t id = 0; id < size; ++id) {
    const size_t length = at < bytes.size() ? static_cast<uint8_t>(bytes[at]) : 0;
    if (length == 0 || at + 1 + length > bytes.size())
      refuse("{} is truncated or damaged at byte {}, in token {} of {}; copy it again", name, at, id, size);
    vocabulary.pieces.emplace_back(bytes.substr(at + 1, length));
    vocabulary.types.push_back(id == end_of_text ? TokenType::control : TokenType::normal);
    at += 1 + length;
  }
  if (at != bytes.size()) refuse("{} goes on after its last token, at byte {}; copy it again", name, at);

  TokenizerState state = TokenizerState::of(name, std::move(vocabulary));
  if (state.is_bytes) return Tokenizer::bytes();
  if (state.fingerprint == kGpt2Fingerprint) {
    const std::vector<std::string>& pieces = state.vocabulary->pieces;
    state = parse_tokenizer_json(write_tokenizer_json(pieces, recover_gpt2_merges(pieces), {kGpt2EndOfText}), name);
  }
  state.set_end_of_text(end_of_text);
  return make_tokenizer(std::move(state));
}

std::string write_llmc_tokenizer(const Tokenizer& tokenizer) {
  // llm.c starts every sample from the end of text, so a tokenizer without one offers id 0.
  const BinHeader header{
      BinHeader::kTokenizer, 2, {static_cast<int32_t>(tokenizer.size()), tokenizer.end_of_text().value_or(0)}};
  std::string bytes(header.bytes());
  for (Token id = 0; id < tokenizer.size(); ++id) {
    const std::string piece =
        tokenizer.bytes_of(id).empty() ? tokenizer.spelling(id) : std::string(tokenizer.bytes_of(id));
    if (piece.size() > 255)
      refuse("token {} of {} has {} bytes, but llm.c's tokenizer file allows 255; export with --format hf", id,
             tokenizer.name(), piece.size());
    bytes += static_cast<char>(piece.size());
    bytes += piece;
  }
  return bytes;
}

}  // namespace lmsmith
