// Collectives on the host's memory, through MPI.
#include <mpi.h>

#include <array>

#include "core/fail.h"
#include "core/portable.h"
#include "dist/mpi_world.h"

namespace lmsmith::dist {
namespace {

constexpr int64_t kMostBytesACall = kGiB;  // MPI counts in ints

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI failed: {}; --rendezvous HOST:PORT does without it", text.data());
}

void broadcast_from(int root, void* bytes, int64_t size) {
  for (int64_t done = 0; done < size; done += kMostBytesACall) {
    const auto count = static_cast<int>(std::min(kMostBytesACall, size - done));
    check(MPI_Bcast(static_cast<std::byte*>(bytes) + done, count, MPI_BYTE, root, MPI_COMM_WORLD));
  }
}

class World final : public MpiWorld {
 public:
  World() {
    int started = 0;
    MPI_Initialized(&started);
    owned_ = started == 0;
    int provided = 0;
    if (owned_) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided));
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &count_);
    MPI_Comm machine = MPI_COMM_NULL;
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
    MPI_Comm_size(machine, &local_count_);
    MPI_Comm_free(&machine);
  }

  int count() const override { return count_; }
  bool on_one_machine() const override { return local_count_ == count_; }

  std::string broadcast(std::string bytes) override {
    size_t size = bytes.size();
    broadcast_from(0, &size, sizeof size);
    bytes.resize(size);
    broadcast_from(0, bytes.data(), std::ssize(bytes));
    return bytes;
  }

  void run(const Collective& op) override {
    const Tensor& tensor = op.tensor;
    if (op.kind == Collective::Kind::broadcast) return broadcast_from(op.root, tensor.data(), tensor.bytes());
    if (op.kind == Collective::Kind::gather) {
      for (int rank = 0; rank < count_; ++rank)
        broadcast_from(rank, tensor.slice_rows(rank, 1).data(), tensor.bytes() / count_);
      return;
    }
    constexpr int64_t kMost = kMostBytesACall / sizeof(float);
    for (int64_t done = 0; done < tensor.size(); done += kMost) {
      reduce(op, tensor.data<float>() + done, static_cast<int>(std::min(kMost, tensor.size() - done)));
    }
  }

  void finish() override {
    if (owned_) check(MPI_Finalize());
  }

 private:
  void reduce(const Collective& op, float* values, int count) const {
    MPI_Op combine = op.kind == Collective::Kind::max ? MPI_MAX : MPI_SUM;
    if (op.kind != Collective::Kind::sum_to)
      return check(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, combine, MPI_COMM_WORLD));
    const bool root = rank_ == op.root;
    check(MPI_Reduce(root ? MPI_IN_PLACE : values, root ? values : nullptr, count, MPI_FLOAT, combine, op.root,
                     MPI_COMM_WORLD));
  }

  bool owned_ = false;  // a program that uses lmsmith as a library may have started MPI itself
  int rank_ = 0;
  int count_ = 1;
  int local_count_ = 1;
};

}  // namespace
}  // namespace lmsmith::dist

lmsmith::dist::MpiWorld* lmsmith_open_mpi() { return new lmsmith::dist::World; }
