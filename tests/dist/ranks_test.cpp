// The parts of a job, each in one process: launchers, meeting, devices, shares and the passes.
#ifndef _WIN32
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#endif

#include <deque>
#include <fstream>
#include <future>

#include "backends/reference/reference.h"
#include "core/random.h"
#include "dist/rank_device.h"
#include "dist/rendezvous.h"
#include "dist/watchdog.h"
#include "optim/shares.h"
#include "support/environment.h"
#include "support/testing.h"
#include "train/loop/train_step.h"
#include "train/plan/footprint.h"

namespace lmsmith::dist {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Variables = std::vector<std::pair<const char*, const char*>>;

Place place_with(const Variables& variables) {
  std::deque<ScopedVariable> set;
  for (const auto& [name, value] : variables) set.emplace_back(name, value);
  return find_place();
}

TEST(Launchers, AreKnownByTheirVariables) {
  const auto found = [](const Variables& variables) {
    const Place place = place_with(variables);
    return std::tuple(place.launcher, place.rank, place.count, place.local_rank.value_or(-1), place.rendezvous);
  };
  Variables variables{{"SLURM_NTASKS", "8"}, {"SLURM_PROCID", "5"}, {"SLURM_LOCALID", "1"}};
  EXPECT_EQ(found(variables), std::tuple(Launcher::none, 0, 1, -1, "")) << "a bare sbatch script";
  variables.emplace_back("SLURM_STEP_ID", "0");
  EXPECT_EQ(found(variables), std::tuple(Launcher::srun, 5, 8, 1, ""));
  variables.insert(variables.end(), {{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}});
  EXPECT_EQ(found(variables), std::tuple(Launcher::mpirun, 2, 3, -1, ""));
  variables.insert(
      variables.end(),
      {{"RANK", "3"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "0"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "29500"}});
  EXPECT_EQ(found(variables), std::tuple(Launcher::torchrun, 3, 4, 0, "head:29500"));
  variables.emplace_back("TORCHELASTIC_USE_AGENT_STORE", "True");
  EXPECT_EQ(found(variables), std::tuple(Launcher::torchrun, 3, 4, 0, "head:29501"));
  EXPECT_THAT([] { place_with({{"RANK", "4"}, {"WORLD_SIZE", "4"}}); }, Refuses("RANK=4", "0 to 3"));
}

#ifndef _WIN32
// Stands for the task that srun started, with this as its standard input.
Place place_beside_task(const char* input) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, input, O_RDONLY | O_NOCTTY, 0);
  std::string program = "sleep";
  std::string seconds = "60";
  const std::array<char*, 3> arguments{program.data(), seconds.data()};
  pid_t task = 0;
  if (posix_spawnp(&task, "sleep", &actions, nullptr, arguments.data(), environ) != 0) throw Error("no sleep");
  posix_spawn_file_actions_destroy(&actions);
  const std::string id = std::to_string(task);
  Place place = place_with({{"SLURM_STEP_ID", "0"},
                            {"SLURM_NTASKS", "4"},
                            {"SLURM_PROCID", "0"},
                            {"SLURM_PTY_PORT", "40000"},
                            {"SLURM_TASK_PID", id.c_str()}});
  kill(task, SIGKILL);
  waitpid(task, nullptr, 0);
  return place;
}

TEST(Launchers, AProcessInSlurmsInteractiveShellIsAlone) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_EQ(unlockpt(terminal), 0);
  EXPECT_EQ(place_beside_task(ptsname(terminal)).count, 1);
  close(terminal);
  EXPECT_EQ(place_beside_task("/dev/null").count, 4) << "an srun from that shell";
}
#endif

TEST(Watchdog, EndsTheJobSoonAfterALinkBreaks) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto stuck_in_a_collective = [] {
    Watchdog watchdog({.rank = 1, .count = 2}, {}, kUsualTimeout);
    watchdog.set_step(7);
    watchdog.watch([polls = 0]() mutable {
      if (++polls == 3) throw Error("the link is down");
    });
    std::this_thread::sleep_for(std::chrono::seconds(30));
  };
  EXPECT_EXIT(stuck_in_a_collective(), testing::ExitedWithCode(1), "rank 1 failed at step 7: the link is down");
}

TEST(Watchdog, NamesARankThatDiedThoughItsLinkBrokeFirst) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto losing_a_rank = [] {
    const os::Socket listener = os::Socket::listen({os::kLoopback});
    os::Socket theirs = os::Socket::connect({os::kLoopback, listener.port()}, 10);
    os::Socket::wait_for_any(std::array{&listener}, 10);
    std::vector<Line> lines;
    lines.emplace_back(listener.accept());
    Watchdog watchdog({.count = 2}, std::move(lines), kUsualTimeout);
    watchdog.set_step(7);
    std::promise<void> broken;
    watchdog.watch([&] {
      broken.set_value();
      throw Error("the link is down");
    });
    broken.get_future().wait();
    theirs = {};
    std::this_thread::sleep_for(std::chrono::seconds(30));
  };
  EXPECT_EXIT(losing_a_rank(), testing::ExitedWithCode(1), "rank 1 died at step 7");
}

os::Address free_address() { return {os::kLoopback, os::Socket::listen({os::kLoopback}).port()}; }

TEST(Rendezvous, StrayCallersNeitherJoinNorStall) {
  const os::Address address = free_address();
  const auto meet = [&](int rank, const char* job, double timeout) {
    return meet_at(address, {.rank = rank, .count = 2, .job = job}, timeout).data.size();
  };
  auto host = std::async(std::launch::async, meet, 0, "ours", 60);
  os::Socket silent;
  while (!silent && host.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready)
    silent = os::Socket::connect(address, 1);
  const os::Socket chatty = os::Socket::connect(address, 1);
  chatty.send_now("GET / HTTP/1.1\r\n" + std::string(5000, 'x'));
  EXPECT_THAT([&] { meet(1, "theirs", 1); }, ThrowsMessage<Error>(HasSubstr("another job")));
  EXPECT_EQ(meet(1, "ours", 60), 1);
  EXPECT_EQ(host.get(), 1);
}

TEST(Rendezvous, PassesOverAStaleFile) {
  const TempFolder folder;
  const os::Socket mute = os::Socket::listen({os::kLoopback});
  folder.write(kRendezvousName, os::Address{os::kLoopback, mute.port()}.text() + " old");
  auto guest = std::async(std::launch::async, [&] { return meet_in(folder.path(), {.rank = 1, .count = 2}, 60); });
  os::Socket::wait_for_any(std::array{&mute}, 60);
  EXPECT_EQ(meet_in(folder.path(), {.count = 2}, 60).data.size(), 1);
  EXPECT_EQ(guest.get().data.size(), 1);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(Rendezvous, TheLastWelcomeMayArriveAfterTheFileHasGone) {
  const TempFolder folder;
  const os::Socket listener = os::Socket::listen({os::kLoopback});
  const fs::path file = folder.write(kRendezvousName, os::Address{os::kLoopback, listener.port()}.text() + " key");
  auto guest = std::async(std::launch::async, [&] { return meet_in(folder.path(), {.rank = 1, .count = 2}, 10); });
  const auto next_caller = [&] {
    os::Socket::wait_for_any(std::array{&listener}, 10);
    return Line(listener.accept());
  };
  const Line data = next_caller();
  data.send("welcome");
  const Line watch = next_caller();
  fs::remove(file);
  guest.wait_for(std::chrono::milliseconds(200));
  watch.send("welcome");
  watch.send("all here");
  EXPECT_EQ(guest.get().watch.size(), 1);
}

TEST(Rendezvous, LeavesNoFolderThoughTheFileIsBeingRead) {
  const TempFolder folder;
  auto host = std::async(std::launch::async, [&] { return meet_in(folder / "run", {.count = 2}, 60); });
  const fs::path file = folder / "run" / kRendezvousName;
  while (!fs::exists(file)) host.wait_for(std::chrono::milliseconds(10));
  std::ifstream reader(file);
  const fs::path kept_by_nfs = folder.write("run/.nfs0001", "");
  meet_in(folder / "run", {.rank = 1, .count = 2}, 60);
  host.wait_for(std::chrono::milliseconds(50));
  reader.close();
  fs::remove(kept_by_nfs);
  EXPECT_EQ(host.get().data.size(), 1);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(Rendezvous, NamesWhoIsMissing) {
  const TempFolder folder;
  EXPECT_THAT([&] { meet_in(folder / "a/b", {.count = 3}, 0.1); },
              ThrowsMessage<Error>(HasSubstr("rank 1, rank 2 did not reach 127.0.0.1")));
  EXPECT_THAT([&] { meet_in(folder / "a/b", {.rank = 2, .count = 3}, 0.1); },
              ThrowsMessage<Error>(HasSubstr("did not find rank 0")));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

// What each of three ranks asks of a stand-in for the machine's devices.
std::vector<std::vector<std::string>> devices_opened(Launcher launcher, int visible) {
  const TempFolder folder;
  std::vector<std::vector<std::string>> calls(3);
  std::vector<std::future<void>> threads(3);
  for (int rank = 0; rank < 3; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] {
      const DeviceLayer layer{[&] { return visible; },
                              [&](const std::string& device, int /*threads*/) {
                                calls[rank].push_back(device);
                                return open_reference();
                              }};
      Ranks::run({.place = {launcher, rank, 3}, .folder = folder.path()},
                 [&](Ranks& ranks) { open_for_rank(ranks, layer, "auto", 0); });
    });
  }
  for (std::future<void>& thread : threads) thread.get();
  return calls;
}

TEST(Devices, ARankTouchesNoneButItsOwn) {
  EXPECT_THAT(devices_opened(Launcher::lmsmith, 8),
              ElementsAre(ElementsAre("cuda:0"), ElementsAre("cuda:1"), ElementsAre("cuda:2")));
  EXPECT_THAT(devices_opened(Launcher::srun, 1), testing::Each(ElementsAre("cuda:0")));
}

StepProgram program_for(OptimizerKind kind, bool ternary, const Sharing& sharing, int64_t batch = 6) {
  ModelConfig model{.family = "llama", .layers = 3, .width = 72, .vocab = 300, .context = 8, .heads = 2};
  model.ternary = ternary;
  return build_step_program({.model = completed(model),
                             .optimizer = {.kind = kind, .weight_decay = 0.1},
                             .precision = Precision::bf16,
                             .seq = 8,
                             .batch = batch,
                             .sharing = sharing},
                            {.head_chunk = 8}, Target());
}

TEST(Graphs, AreOffWhereRanksRunDifferentRoutinesTogether) {
  for (const int zero : {0, 1, 2, 3}) {
    const StepProgram step = program_for(OptimizerKind::adamw, false, {.ranks = 2, .zero = zero});
    EXPECT_EQ(run_options_for(step.layout, {.graph = true}).graph, zero < 3) << zero;
    EXPECT_FALSE(run_options_for(step.layout, {.graph = false}).graph);
  }
}

// Ranks that are handed the summed gradients need no others.
class Nobody final : public Team {
  int rank() const override { return 0; }
  int count() const override { return 1; }
  std::string broadcast(std::string bytes) override { return bytes; }
  void run_on_host(const Collective& /*op*/) override {}
  void set_waiting(bool /*waiting*/) override {}
};

// Puts into `state` what this rank holds of it after two updates on made-up gradients.
void update_twice(StepProgram program, std::map<std::string, std::string>& state) {
  Nobody nobody;
  const std::unique_ptr<Backend> backend = open_reference();
  backend->join(nobody);
  TrainStep step(*backend, std::move(program));
  const StepLayout& layout = step.layout();
  const Parameters& parameters = layout.parameters;
  Executable& executable = step.executable();
  step.load(initial_weights(1));
  std::vector<float> gradients(parameters.flat_size());
  for (uint32_t update = 0; update < 2; ++update) {
    for (uint32_t i = 0; i < gradients.size(); ++i) gradients[i] = uniform(philox(2, i, update, 0, 0).word[0]) - 0.5F;
    const StepInput input = optimizer_input(layout.config.optimizer, 0.01, update);
    const StepResult result{.grad_factor = 1};
    executable.write(parameters.gradients, gradients.data());
    executable.upload(layout.input, &input);
    executable.upload(layout.result, &result);
    executable.run(layout.routines.update);
  }

  const auto keep = [&](const std::string& name, const Tensor& tensor, const Range& held) {
    const Range part = held.within({tensor.offset, tensor.offset + tensor.bytes()});
    state[name].resize(tensor.bytes());
    executable.download({tensor.buffer, DType::u8, part.first, 1, part.size()},
                        &state[name][part.first - tensor.offset]);
  };
  std::vector<CarriedTensor> tensors = layout.carried;
  for (const Parameter& p : parameters.list()) {
    tensors.push_back({p.name, p.most_exact()});
  }
  for (const auto& [name, tensor] : tensors) keep(name, tensor, executable.program().buffers[tensor.buffer].held());
  const Sharing& sharing = layout.config.sharing;
  const Range own = share_out(parameters, layout.config.optimizer, sharing.rank, sharing.ranks).own();
  keep("working", parameters.working, {2 * own.first, 2 * own.end});
}

TEST(Shares, EqualGradientsGiveEqualBytes) {
  using enum OptimizerKind;
  for (const auto& [kind, ternary] :
       {std::pair(adamw, false), {muon, false}, {sr4, false}, {adamw, true}, {sr4w, true}}) {
    std::map<std::string, std::string> whole;
    update_twice(program_for(kind, ternary, {}), whole);
    for (const auto& [ranks, zero] : {std::pair(2, 1), {3, 2}, {7, 1}, {4, 3}}) {
      std::map<std::string, std::string> shared;
      for (int rank = 0; rank < ranks; ++rank) update_twice(program_for(kind, ternary, {rank, ranks, zero}), shared);
      for (const auto& [name, bytes] : whole)
        EXPECT_TRUE(shared[name] == bytes) << name_of(kind) << ", " << ranks << " ranks: " << name;
    }
  }
}

TEST(Shares, AreCountedByTheMemoryPlan) {
  const auto half_of = [](int64_t whole) {
    return AllOf(testing::Gt(whole * 45 / 100), testing::Lt(whole * 55 / 100));
  };
  for (const OptimizerKind kind : {OptimizerKind::adamw, OptimizerKind::muon, OptimizerKind::sr4}) {
    const StepProgram alone = program_for(kind, false, {});
    for (int rank = 0; rank < 2; ++rank)
      EXPECT_THAT(optimizer_bytes(program_for(kind, false, {rank, 2, 1})), half_of(optimizer_bytes(alone)))
          << name_of(kind);
  }
  const auto gradients = [](int zero) {
    return program_for(OptimizerKind::adamw, false, {1, 2, zero}).memory.bytes_for(Purpose::gradients);
  };
  EXPECT_THAT(gradients(2), half_of(gradients(1)));
  const auto weights = [](const Sharing& sharing) {
    return program_for(OptimizerKind::adamw, false, sharing).memory.bytes_for(Purpose::weights);
  };
  EXPECT_THAT(weights({1, 2, 3}), half_of(weights({})));
}

TEST(Collectives, RunOnceAStepBesideTheBackwardPass) {
  const auto is_collective = [](const Op& op) { return op.as<Collective>() != nullptr; };
  const StepProgram alone = program_for(OptimizerKind::adamw, false, {});
  for (const Routine& routine : alone.program.routines) {
    EXPECT_TRUE(std::ranges::none_of(routine.ops, is_collective)) << "a rank that is alone";
  }
  for (int zero = 0; zero <= 2; ++zero) {
    const StepProgram step = program_for(OptimizerKind::adamw, false, {0, 2, zero});
    const std::vector<PassRoutine>& passes = step.layout.routines.passes;
    EXPECT_EQ(std::ranges::any_of(step.program.routines[passes.front().routine].ops, is_collective), zero == 2);
    std::vector<Tensor> in_flight;
    double beside = 0;
    double all = 0;
    for (const Op& op : step.program.routines[passes.back().routine].ops) {
      if (const auto* await = op.as<Await>()) {
        EXPECT_EQ(std::erase(in_flight, await->tensor), 1);
      }
      for (const Tensor& tensor : in_flight) EXPECT_FALSE(op.reads(tensor) || op.writes(tensor)) << op.name();
      if (const auto* collective = op.as<Collective>()) in_flight.push_back(collective->tensor);
      beside += in_flight.empty() ? 0 : op.flops();
      all += op.flops();
    }
    EXPECT_TRUE(in_flight.empty());
    EXPECT_GT(beside, all / 2) << "of the two thirds that are the backward pass, at stage " << zero;
  }
}

}  // namespace
}  // namespace lmsmith::dist
