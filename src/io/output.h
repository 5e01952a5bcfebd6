// The rule for everything that a command writes: lmsmith replaces only what it wrote and nobody has changed since, it
// never replaces an input, and an output appears whole or not at all. It knows its own files by receipts, which hold
// their checksums and lie beside them in `.lmsmith/`.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "io/staging.h"

namespace lmsmith {

struct Destination {
  fs::path path;
  bool force = false;  // replace other people's files too
  // What the command reads. A folder stands for all the files in it, but for earlier outputs of the same kind.
  std::vector<fs::path> inputs;
  std::string flag = "--out";  // for messages
};

// The rule itself, for a file that exists. `ours` says that lmsmith wrote it and that it has not changed. An empty file
// holds nothing to lose.
void check_replaceable(const Destination& destination, const fs::path& file, bool ours);

// Constructing one refuses what it may not replace, so do that before the work starts.
class Output {
 public:
  using Claims = std::function<bool(const std::string& name)>;

  // `kind`, such as "report", keeps one command from replacing the output of another.
  // One file, and any `companions`: the names of files that go beside it.
  Output(std::string kind, const Destination& file, std::vector<std::string> companions = {});
  // Files in a folder. `claims` says which names belong to such an output, whether or not it writes them this time:
  // the files that have them all go when it is committed. Others stay.
  Output(std::string kind, const Destination& folder, Claims claims);

  // Where to write: the file, or the folder.
  const fs::path& staged() const { return staged_; }

  void commit();

 private:
  void check();

  std::string kind_;
  Destination destination_;
  fs::path folder_;
  Claims claims_;
  Staging staging_;
  fs::path staged_;
  struct Earlier {
    std::string stamp;    // when it was checked
    std::string receipt;  // if it is ours
  };
  std::map<std::string, Earlier> earlier_;
};

// As checkpoints' manifests store it, so it must never change.
std::string checksum_of(const fs::path& file);

}  // namespace lmsmith
