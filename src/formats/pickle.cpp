#include "formats/pickle.h"

#include <map>

namespace lmsmith {
namespace {

using enum Pickled::Kind;

class Machine {
 public:
  Machine(ByteReader reader, std::deque<Pickled>& values) : in_(reader), values_(values) {}

  const Pickled& run() {
    for (uint64_t code = in_.number(1); code != '.'; code = in_.number(1)) obey(static_cast<uint8_t>(code));
    return top();
  }

 private:
  // The opcodes that torch.save writes, in protocols 2 to 5.
  void obey(uint8_t code) {
    switch (code) {
      case 0x80: in_.take(1); break;  // the protocol
      case 0x95: in_.take(8); break;  // a frame's length
      case '(': marks_.push_back(stack_.size()); break;

      case 'K': push_number(in_.number(1)); break;
      case 'M': push_number(in_.number(2)); break;
      case 'J': push_number(static_cast<int32_t>(in_.number(4))); break;
      case 0x8a: push_number(in_.number(std::min<uint64_t>(in_.number(1), 8))); break;
      case 0x88: push_number(1); break;
      case 0x89:
      case 'N': push_number(0); break;
      case 'X': push({text, 0, in_.take(in_.number(4))}); break;
      case 0x8c: push({text, 0, in_.take(in_.number(1))}); break;

      case ')':
      case ']':
      case '}': push({}); break;
      case 0x85:
      case 0x86:
      case 0x87: push({group, 0, {}, pop(code - 0x84)}); break;
      case 't': push({group, 0, {}, pop_to_mark()}); break;
      case 'a': extend(pop(1)); break;
      case 's': extend(pop(2)); break;
      case 'e':
      case 'u': extend(pop_to_mark()); break;

      case 'c':
        line();
        push({name, 0, line()});
        break;
      case 0x93: push({name, 0, pop(2)[1]->text}); break;
      case 'R': push({call, 0, {}, pop(2)}); break;
      case 'Q': push({reference, 0, {}, pop(1)}); break;
      case 'b': pop(1); break;  // an object's attributes

      case 'q': remember(in_.number(1)); break;
      case 'r': remember(in_.number(4)); break;
      case 0x94: remember(memo_.size()); break;
      case 'h': recall(in_.number(1)); break;
      case 'j': recall(in_.number(4)); break;
      default: in_.damaged(fmt::format("its pickle has the opcode {:#x}, which no table of tensors needs", code));
    }
  }

  void push(Pickled value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_number(uint64_t value) { push({number, static_cast<int64_t>(value)}); }

  Pickled& top() {
    if (stack_.empty()) in_.damaged("its pickle uses a value that it has not made");
    return *stack_.back();
  }

  std::vector<const Pickled*> pop(size_t count) {
    if (count > stack_.size()) in_.damaged("its pickle uses a value that it has not made");
    std::vector<const Pickled*> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const Pickled*> pop_to_mark() {
    if (marks_.empty()) in_.damaged("its pickle ends a group that it has not begun");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void extend(const std::vector<const Pickled*>& items) {
    top().items.insert(top().items.end(), items.begin(), items.end());
  }
  void remember(uint64_t key) { memo_[key] = &top(); }

  void recall(uint64_t key) {
    if (!memo_.contains(key)) in_.damaged("its pickle recalls a value that it has not stored");
    stack_.push_back(memo_[key]);
  }

  std::string_view line() {
    const std::string_view taken = in_.take(std::min(in_.rest().find('\n'), in_.rest().size()));
    in_.take(1);
    return taken;
  }

  ByteReader in_;
  std::deque<Pickled>& values_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Pickled*> memo_;
};

}  // namespace

const Pickled& unpickle(ByteReader reader, std::deque<Pickled>& values) { return Machine(reader, values).run(); }

}  // namespace lmsmith
