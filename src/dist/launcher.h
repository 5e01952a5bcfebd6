// Which rank of which job this process is, as the program that started it tells.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lmsmith::dist {

enum class Launcher : uint8_t { none, lmsmith, torchrun, mpirun, srun };

struct Place {
  Launcher launcher = Launcher::none;
  int rank = 0;
  int count = 1;
  std::optional<int> local_rank;  // on this machine, where the launcher says
  bool several_machines = false;  // where it says so
  bool own_cores = false;         // the cores that this process may use are for it alone
  std::string job;                // tells this job from others, where the launcher has a name for it
  std::string rendezvous;         // where the launcher would have ranks meet, if anywhere
};

// From the environment. A process that no launcher started, such as a bare sbatch script, is alone.
Place find_place();

// Turns this process into `count` ranks, which return nothing and go on. The process itself returns, once they have all
// ended, the status to exit with. Call it before any thread is started or any device is opened.
std::optional<int> start_local_ranks(int count);

// Text that no other call gives.
std::string unique_name();

}  // namespace lmsmith::dist
