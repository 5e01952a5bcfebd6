// A back end's kernels, by the op that each runs.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/error.h"
#include "ir/op.h"

namespace lmsmith {

// `Context` is whatever the back end gives its kernels: a stream, library handles, scratch.
template <class Context>
class KernelTable {
 public:
  using Kernel = std::function<void(const Op&, Context&)>;

  template <class T>
  void add(void (*kernel)(const T&, Context&)) {
    kernels_[T::kName] = [kernel](const Op& op, Context& context) { kernel(*op.as<T>(), context); };
  }
  template <class T>
  void add(void (*kernel)(const T&)) {
    kernels_[T::kName] = [kernel](const Op& op, Context&) { kernel(*op.as<T>()); };
  }

  const Kernel& find(const Op& op, const std::string& device) const {
    const auto found = kernels_.find(op.name());
    if (found != kernels_.end()) return found->second;
    throw InputError("this model or optimizer needs the op " + std::string(op.name()) + ", which has no kernel for " +
                     device + "; choose another --device");
  }

 private:
  std::map<std::string, Kernel, std::less<>> kernels_;
};

}  // namespace lmsmith
