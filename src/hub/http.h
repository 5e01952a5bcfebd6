// One HTTP request.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace lmsmith::hub {

struct Response {
  int status = 0;
  std::string failure;                         // why the exchange broke off; empty if it did not
  bool unreachable = false;                    // nobody answered at that address
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// Takes the bytes of the file that start at `offset`.
using BodySink = std::function<void(int64_t offset, std::string_view bytes)>;

// Without a `sink` it is a HEAD. With one, it asks for the file from byte `from` on, which a server may answer with all
// of it. It follows no redirect, and the body of an error does not reach `sink`.
Response http_request(const std::string& url, const std::string& token, int64_t from, const BodySink* sink);

}  // namespace lmsmith::hub
