// How ranks find each other: rank 0 listens, and every other rank calls it.
#pragma once

#include <functional>
#include <vector>

#include "dist/launcher.h"
#include "dist/line.h"
#include "platform/file.h"

namespace lmsmith::dist {

// Rank 0 has a pair to each other rank, in order; the others have one, to rank 0.
struct Connections {
  std::vector<os::Socket> data;
  std::vector<Line> watch;  // the watchdogs', which no transfer may hold up
};

// Each returns once all ranks have come, and is an Error that names the missing ones after `timeout` seconds.
Connections meet_at(const os::Address& address, const Place& place, double timeout);
// Rank 0 leaves its address in a file for as long as it waits.
Connections meet_in(const fs::path& folder, const Place& place, double timeout);
// `broadcast` gives every rank the text that rank 0 gave it.
Connections meet_through(const std::function<std::string(std::string)>& broadcast, const Place& place, double timeout);

constexpr const char* kRendezvousName = ".lmsmith-rendezvous";

}  // namespace lmsmith::dist
