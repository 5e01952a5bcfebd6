#include "backends/cuda/collectives.h"

#include <array>

#include "core/fail.h"
#include "core/portable.h"
#include "platform/os.h"

namespace lmsmith::cuda {
namespace {

// NCCL 2's interface, as far as it is used here. It has never changed, and building needs no NCCL this way.
using UniqueId = std::array<char, 128>;
constexpr int kBytes = 1;
constexpr int kFloats = 7;
constexpr int kSum = 0;
constexpr int kMax = 2;
constexpr int kInProgress = 7;

os::Library open_nccl() try { return os::Library::open("libnccl.so.2"); } catch (const Error& error) {
  if (os::kWindows) refuse("several GPUs need NCCL, which does not exist for Windows; use one GPU, or WSL2");
  fail("several GPUs need NCCL ({}); install libnccl2, or add its folder to LD_LIBRARY_PATH", error.what());
}

void start_collective(const Collective& op, Context& context) { context.collectives->start(op, context.stream); }
void await_collective(const Await& op, Context& context) { context.collectives->await(op, context.stream); }

}  // namespace

struct Collectives::Nccl {
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int status = library.function<int(Arguments...)>(name)(arguments...);
    if (status == 0) return;
    fail("{} failed: {}; each rank needs a GPU of its own, and NCCL_DEBUG=INFO says more", name, describe(status));
  }

  // A collective whose link has broken never ends, and only this tells why.
  void check_links(void* communicator) const {
    int status = 0;
    call("ncclCommGetAsyncError", communicator, &status);
    if (status != 0 && status != kInProgress) fail("a link between the GPUs has broken: {}", describe(status));
  }

  std::string describe(int status) const {
    return fmt::format("{} ({})", library.function<const char*(int)>("ncclGetErrorString")(status),
                       library.function<const char*(void*)>("ncclGetLastError")(nullptr));
  }

  os::Library library = open_nccl();
};

// On an ordinary stream, a collective would wait for a free multiprocessor behind the whole backward pass.
Collectives::Collectives(Team& team) : team_(team), nccl_(std::make_unique<Nccl>()), stream_(make_urgent_stream()) {
  UniqueId id{};
  if (team.rank() == 0) nccl_->call("ncclGetUniqueId", &id);
  team.broadcast({id.begin(), id.end()}).copy(id.data(), id.size());
  const Team::Wait wait(&team);
  nccl_->call("ncclCommInitRank", &communicator_, team.count(), id, team.rank());
  connect();
  team.watch([this] { nccl_->check_links(communicator_); });
}

// After a failure, the other ranks may never come.
Collectives::~Collectives() {
  team_.watch({});
  if (std::uncaught_exceptions() > 0) return;
  const Team::Wait wait(&team_);
  cudaDeviceSynchronize();
  try {
    nccl_->call("ncclCommDestroy", communicator_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the work is done, and the process is about to end
  }
}

// NCCL takes memory for its connections when they are first used, and the plan has to know of it.
void Collectives::connect() {
  const int64_t cols = ceil_div(4 * kMiB, team_.count());
  const Memory memory = allocate_on_device(team_.count() * cols * size_of(DType::f32));
  const Tensor large{.buffer = 0, .rows = team_.count(), .cols = cols, .address = memory.get()};
  using enum Collective::Kind;
  for (const Tensor& tensor : {large, large.reshape(team_.count(), 1)}) {
    for (const Collective::Kind kind : {sum, sum_to, broadcast, gather}) enqueue({kind, tensor});
  }
  check(cudaStreamSynchronize(stream_.get()), "connecting the GPUs");
}

void Collectives::enqueue(const Collective& op) {
  void* data = op.tensor.data();
  const auto floats = static_cast<size_t>(op.tensor.size());
  const auto bytes = static_cast<size_t>(op.tensor.bytes());
  const auto call = [&](const char* name, auto... arguments) {
    nccl_->call(name, arguments..., communicator_, stream_.get());
  };
  switch (op.kind) {
    case Collective::Kind::sum: return call("ncclAllReduce", data, data, floats, kFloats, kSum);
    case Collective::Kind::max: return call("ncclAllReduce", data, data, floats, kFloats, kMax);
    case Collective::Kind::sum_to: return call("ncclReduce", data, data, floats, kFloats, kSum, op.root);
    case Collective::Kind::broadcast: return call("ncclBroadcast", data, data, bytes, kBytes, op.root);
    case Collective::Kind::gather:
      return call("ncclAllGather", op.tensor.slice_rows(team_.rank(), 1).data(), data, bytes / team_.count(), kBytes);
  }
}

void Collectives::start(const Collective& op, cudaStream_t stream) {
  Event& done = done_[op.tensor.address];
  if (!done) done = make_event();
  check(cudaEventRecord(ready_.get(), stream), "starting a collective");
  check(cudaStreamWaitEvent(stream_.get(), ready_.get(), 0), "starting a collective");
  enqueue(op);
  check(cudaEventRecord(done.get(), stream_.get()), "starting a collective");
}

void Collectives::await(const Await& op, cudaStream_t stream) {
  check(cudaStreamWaitEvent(stream, done_.at(op.tensor.address).get(), 0), "waiting for a collective");
}

void add_collective_kernels(Kernels& kernels) {
  kernels.add(start_collective);
  kernels.add(await_collective);
}

}  // namespace lmsmith::cuda
