// What every op is, and the box that lets ops of all kinds share a list.
//
// An op is a plain struct with
//   static constexpr const char* kName;
//   void operands(Operands&);        names its tensors
//   double flops() const;            optional: its work on the matrix units
//   void backward(Tape&) const;      optional: records the ops that carry gradients back through it
// The set is open: a new op is a new struct, and nothing else lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ir/tensor.h"

namespace lmsmith {

class Recorder;
class Tape;

struct Operand {
  Tensor* tensor;
  bool read;
  bool written;
};

// Collects the operands that are present.
class Operands : public std::vector<Operand> {
 public:
  template <class... Tensors>
  Operands& reads(Tensors&... tensors) {
    return (add(tensors, true, false), ..., *this);
  }
  template <class... Tensors>
  Operands& writes(Tensors&... tensors) {
    return (add(tensors, false, true), ..., *this);
  }
  template <class... Tensors>
  Operands& updates(Tensors&... tensors) {
    return (add(tensors, true, true), ..., *this);
  }

 private:
  void add(Tensor& tensor, bool read, bool written);
  void add(Total& total, bool read, bool written) { add(total.tensor, read || total.accumulate, written); }
};

class Op {
 public:
  template <class T, class = decltype(T::kName)>
  Op(T op) : box_(std::make_unique<Holder<T>>(std::move(op))) {}  // NOLINT(google-explicit-constructor)
  Op(const Op& other) : scratch(other.scratch), box_(other.box_->clone()) {}
  Op(Op&&) noexcept = default;
  Op& operator=(const Op& other) { return *this = Op(other); }
  Op& operator=(Op&&) noexcept = default;
  ~Op() = default;

  std::string_view name() const { return box_->name(); }

  // Null unless this is a T. Names are compared, not types, since ops cross into modules.
  template <class T>
  T* as() {
    return name() == T::kName ? &static_cast<Holder<T>&>(*box_).op : nullptr;
  }
  template <class T>
  const T* as() const {
    return name() == T::kName ? &static_cast<const Holder<T>&>(*box_).op : nullptr;
  }

  Operands operands() { return box_->operands(); }
  std::vector<Tensor> inputs() const;
  std::vector<Tensor> outputs() const;
  bool reads(const Tensor& tensor) const;  // any part of it
  bool writes(const Tensor& tensor) const;

  double flops() const { return box_->flops(); }
  int64_t bytes_moved() const;  // the least: every input read once and every output written once

  // False if the op has no backward rule.
  bool backward(Tape& tape) const { return box_->backward(tape); }

  // Memory that the kernel may use as it likes, of the size that the target asked the planner for.
  Tensor scratch;

 private:
  struct Box {
    virtual ~Box() = default;
    virtual std::unique_ptr<Box> clone() const = 0;
    virtual std::string_view name() const = 0;
    virtual Operands operands() = 0;
    virtual double flops() const = 0;
    virtual bool backward(Tape& tape) const = 0;
  };

  // C++17 has no `requires`, and CUDA sources include this file.
  template <class T, class = void>
  struct HasFlops : std::false_type {};
  template <class T>
  struct HasFlops<T, std::void_t<decltype(&T::flops)>> : std::true_type {};
  template <class T, class = void>
  struct HasBackward : std::false_type {};
  template <class T>
  struct HasBackward<T, std::void_t<decltype(&T::backward)>> : std::true_type {};

  template <class T>
  struct Holder final : Box {
    explicit Holder(T held) : op(std::move(held)) {}
    std::unique_ptr<Box> clone() const override { return std::make_unique<Holder>(op); }
    std::string_view name() const override { return T::kName; }
    Operands operands() override {
      Operands list;
      op.operands(list);
      return list;
    }
    double flops() const override {
      if constexpr (HasFlops<T>::value) return op.flops();
      return 0;
    }
    bool backward([[maybe_unused]] Tape& tape) const override {
      if constexpr (HasBackward<T>::value) op.backward(tape);
      return HasBackward<T>::value;
    }
    T op;
  };

  std::unique_ptr<Box> box_;
};

using Ops = std::vector<Op>;

}  // namespace lmsmith
