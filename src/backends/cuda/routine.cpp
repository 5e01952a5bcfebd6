#include "backends/cuda/routine.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <optional>

#include "backends/cuda/blas.h"
#include "backends/cuda/capture.h"
#include "backends/cuda/collectives.h"
#include "backends/cuda/stream_pool.h"
#include "backends/cuda/transfers.h"
#include "backends/cuda_target/short_pass.h"
#include "ops/loss.h"

namespace lmsmith::cuda {
namespace {

class GraphRoutine final : public Runnable {
 public:
  GraphRoutine(Ops ops, const Kernels& kernels, const Context& context, const RunOptions& options)
      : ops_(std::move(ops)), context_(context), options_(options) {
    for (const Op& op : ops_) kernels_.push_back(Transfers::takes(op) ? nullptr : &kernels.find(op, "the GPU"));
    if (std::ranges::any_of(ops_, Transfers::takes)) transfers_ = std::make_unique<Transfers>();
  }

  void run() override {
    const Team::Wait wait = wait_in(context_);
    tune_once();
    if (graph_) return check(cudaGraphLaunch(graph_.get(), context_.stream), "launching a graph");
    // The first run goes kernel by kernel, so that the GPU has work while the host makes the graph.
    launch_all(nullptr);
    if (!options_.graph) return;
    Capture capture(context_.stream, ops_);
    launch_all(&capture);
    graph_ = capture.finish();
  }

  std::vector<double> run_timed() override {
    tune_once();
    Stopwatch stopwatch(context_.stream);
    for (size_t i = 0; i < ops_.size(); ++i) {
      nvtxRangePushA(std::string(ops_[i].name()).c_str());
      launch(i);
      nvtxRangePop();
      stopwatch.lap();
    }
    return stopwatch.laps();
  }

 private:
  void launch(size_t i) {
    if (Transfers::takes(ops_[i])) return transfers_->launch(ops_[i], context_.stream);
    context_.scratch = ops_[i].scratch;
    (*kernels_[i])(ops_[i], context_);
  }

  void launch_all(Capture* capture) {
    for (size_t first = 0, end = 0; first < ops_.size(); first = end) {
      end = end_of_independent(ops_, first);
      for (size_t i = first; capture != nullptr && i < end; ++i) capture->admit(ops_[i]);
      end - first > 1 ? launch_side_by_side(first, end) : launch(first);
    }
  }

  void launch_side_by_side(size_t first, size_t end) {
    if (!pool_) pool_.emplace();
    pool_->fork(context_.stream);
    for (size_t i = first; i < end; ++i) {
      Context branch = pool_->context_for(i, ops_[i], context_);
      (*kernels_[i])(ops_[i], branch);
    }
    pool_->join(context_.stream);
  }

  void tune_once() {
    if (!std::exchange(options_.tune, false)) return;
    for (const Op& op : ops_) {
      const auto* product = op.as<Matmul>();
      if (product != nullptr && !small_tiles_take(context_.abilities, *product) &&
          !hopper_takes(context_.abilities, *product))
        context_.blas->tune(product->thin ? in_two_steps(*product)[1] : *product, op.scratch, context_);
      if (const auto* head = op.as<HeadGradient>()) {
        ScratchArena arena(op.scratch);
        const Tensor workspace = HeadScratch{arena, context_.abilities, *head}.workspace;
        for (const Matmul& each : gradient_products(*head, head->hidden))
          context_.blas->tune(each, workspace, context_);
      }
    }
  }

  Ops ops_;
  std::vector<const Kernels::Kernel*> kernels_;
  Context context_;
  RunOptions options_;
  std::optional<StreamPool> pool_;
  std::unique_ptr<Transfers> transfers_;
  GraphInstance graph_;
};

}  // namespace

std::unique_ptr<Runnable> make_routine(Ops ops, const Kernels& kernels, const Context& context,
                                       const RunOptions& options) {
  return std::make_unique<GraphRoutine>(std::move(ops), kernels, context, options);
}

}  // namespace lmsmith::cuda
