// The speedrun transformer with the two changes that paid most: a token shift before each feed-forward layer, as RWKV
// has, and attention that starts out sharper.
#include "core/fail.h"
#include "models/family.h"
#include "models/speedrun/speedrun.h"
#include "ops/rwkv.h"

namespace lmsmith {
namespace {

Head speedrun2(const Layers& net) { return speedrun_stack(net, {.head_gain = 1.4, .shifts = true}); }

void complete_speedrun2(ModelConfig& c) {
  if (c.width % wkv::kHead == 0) return;
  refuse("the token shift of {} takes {} channels at a time, which do not fill --width {}; use --width {}", c.family,
         wkv::kHead, c.width, round_up(c.width, wkv::kHead));
}

}  // namespace

Family speedrun2_family() {
  return {.name = "speedrun2", .forward = speedrun2, .complete = complete_speedrun2, .rope = true};
}

}  // namespace lmsmith
