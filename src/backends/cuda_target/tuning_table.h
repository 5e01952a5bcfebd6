// What `--tune` has chosen, kept in the cache so that a later run makes the same choices and gives the same bits.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "platform/file.h"

namespace lmsmith::cuda {

// A line of the file is the number of a candidate, a space, and the product that it is for.
class TuningTable {
 public:
  // `setting` names all that decides the candidates: the GPU and the library's version.
  explicit TuningTable(std::string setting);

  // The table's choice among `candidates`; if it has none, that of `measure`, which is then added.
  size_t choose(const std::string& product, size_t candidates, const std::function<size_t()>& measure);

 private:
  std::string read() const;
  std::optional<size_t> find(const std::string& product, size_t candidates) const;

  fs::path path_;  // empty if the table cannot be kept
};

}  // namespace lmsmith::cuda
