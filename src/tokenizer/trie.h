// Finds the longest of many strings that a text starts with.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace lmsmith {

class Trie {
 public:
  struct Found {
    int32_t value = -1;
    size_t length = 0;  // 0 if nothing is found
  };

  // `key` is not empty, and `value` not negative.
  void insert(std::string_view key, int32_t value) {
    int32_t node = 0;
    for (const uint8_t byte : key) {
      int32_t& child = node == 0 ? first_[byte] : children_[edge(node, byte)];
      if (child == 0) {
        child = static_cast<int32_t>(values_.size());
        values_.push_back(-1);
      }
      node = child;
    }
    values_[node] = value;
  }

  bool empty() const { return values_.size() == 1; }

  // `text` is not empty.
  Found longest_prefix(std::string_view text) const {
    Found found;
    int32_t node = first_[static_cast<uint8_t>(text[0])];
    for (size_t length = 1; node != 0; ++length) {
      if (values_[node] >= 0) found = {values_[node], length};
      const auto child = length < text.size() ? children_.find(edge(node, text[length])) : children_.end();
      node = child == children_.end() ? 0 : child->second;
    }
    return found;
  }

 private:
  static int64_t edge(int32_t node, uint8_t byte) { return int64_t{node} << 8 | byte; }

  std::array<int32_t, 256> first_{};  // the children of node 0, the root
  std::unordered_map<int64_t, int32_t> children_;
  std::vector<int32_t> values_{-1};  // by node
};

}  // namespace lmsmith
