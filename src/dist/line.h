// A connection that carries short messages, and never waits.
#pragma once

#include "platform/socket.h"

namespace lmsmith::dist {

class Line {
 public:
  Line() = default;
  explicit Line(os::Socket socket) : socket_(std::move(socket)) {}

  const os::Socket& socket() const { return socket_; }
  os::Socket release() { return std::move(socket_); }
  // False once `next` has found that the other end is gone, or that it speaks some other protocol.
  bool open() const { return static_cast<bool>(socket_); }

  void send(std::string_view message) const { socket_.send_now(std::string(message.substr(0, kLongest)) + '\0'); }

  // A message that has arrived whole.
  std::optional<std::string> next() {
    if (open() && unread_.find('\0') == std::string::npos) {
      if (unread_.size() > kLongest || !socket_.receive_now(unread_)) socket_ = {};
    }
    const size_t end = unread_.find('\0');
    if (end == std::string::npos) return {};
    std::string message = unread_.substr(0, end);
    unread_.erase(0, end + 1);
    return message;
  }

 private:
  static constexpr size_t kLongest = 2048;

  os::Socket socket_;
  std::string unread_;
};

}  // namespace lmsmith::dist
