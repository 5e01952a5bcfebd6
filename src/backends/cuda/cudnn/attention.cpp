#include "backends/cuda/cudnn/attention.h"

#include <cudnn_frontend.h>

#include <cmath>
#include <map>

#include "core/error.h"

namespace lmsmith::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Addresses = std::unordered_map<int64_t, void*>;

enum Uid : uint8_t { kQ = 1, kK, kV, kOut, kLogSum, kDOut, kDQ, kDK, kDV };

struct Shape {
  bool backward;
  DType dtype;
  int64_t sequences, length, queries, keys, size;

  auto operator<=>(const Shape&) const = default;
};

template <class AttentionOp>
Shape shape_of(const AttentionOp& op, bool backward) {
  return {backward, op.qkv.dtype, op.sequences(), op.length, op.heads.queries, op.heads.keys, op.heads.size};
}

void describe(Graph& graph, const Shape& s) {
  const int64_t qkv_cols = (s.queries + 2 * s.keys) * s.size;
  const auto lay_out = [&](const Node& node, Uid uid, int64_t heads, int64_t cols) {
    node->set_uid(uid).set_dim({s.sequences, heads, s.length, s.size}).set_stride({s.length * cols, s.size, cols, 1});
    return node;
  };
  const auto lay_out_log_sum = [&](const Node& node) {
    node->set_uid(kLogSum).set_data_type(fe::DataType_t::FLOAT).set_dim({s.sequences, s.queries, s.length, 1});
    node->set_stride({s.queries * s.length, s.length, 1, 1});
    return node;
  };
  const auto input = [&] { return graph.tensor(fe::graph::Tensor_attributes()); };
  graph.set_io_data_type(s.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const Node q = lay_out(input(), kQ, s.queries, qkv_cols);
  const Node k = lay_out(input(), kK, s.keys, qkv_cols);
  const Node v = lay_out(input(), kV, s.keys, qkv_cols);
  const float scale = 1 / std::sqrt(static_cast<float>(s.size));
  if (!s.backward) {
    const auto [out, log_sum] = graph.sdpa(
        q, k, v, fe::graph::SDPA_attributes().set_generate_stats(true).set_attn_scale(scale).set_causal_mask(true));
    lay_out(out, kOut, s.queries, s.queries * s.size)->set_output(true);
    lay_out_log_sum(log_sum)->set_output(true);
    return;
  }
  const auto [d_q, d_k, d_v] = graph.sdpa_backward(
      q, k, v, lay_out(input(), kOut, s.queries, s.queries * s.size),
      lay_out(input(), kDOut, s.queries, s.queries * s.size), lay_out_log_sum(input()),
      fe::graph::SDPA_backward_attributes().set_attn_scale(scale).set_causal_mask(true).set_deterministic_algorithm(
          true));
  lay_out(d_q, kDQ, s.queries, qkv_cols)->set_output(true);
  lay_out(d_k, kDK, s.keys, qkv_cols)->set_output(true);
  lay_out(d_v, kDV, s.keys, qkv_cols)->set_output(true);
}

// Adds the three parts of a fused tensor, from a row on, under three consecutive ids.
void add_qkv(Addresses& addresses, Uid uid, const Tensor& qkv, const Heads& heads, int64_t first_row) {
  addresses[uid] = qkv.slice(first_row * qkv.cols, 1).data();
  addresses[uid + 1] = qkv.slice(first_row * qkv.cols + heads.key_column(), 1).data();
  addresses[uid + 2] = qkv.slice(first_row * qkv.cols + heads.value_column(), 1).data();
}

template <class AttentionOp>
Addresses forward_addresses(const AttentionOp& op, int64_t first_sequence) {
  Addresses addresses{{kOut, op.out.slice_rows(first_sequence * op.length, 1).data()},
                      {kLogSum, op.log_sum.slice_rows(first_sequence * op.heads.queries, 1).data()}};
  add_qkv(addresses, kQ, op.qkv, op.heads, first_sequence * op.length);
  return addresses;
}

class Session final : public CudnnAttention {
 public:
  explicit Session(cudnnHandle_t handle) : handle_(handle) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() override {
    graphs_.clear();
    cudnnDestroy(handle_);
  }

  bool forward(const Attention& op, const Tensor& scratch) override {
    Graph* graph = graph_for(shape_of(op, false), scratch);
    if (graph != nullptr) execute(*graph, forward_addresses(op, 0), scratch);
    return graph != nullptr;
  }

  // The deterministic kernel keeps every score's gradient, so the batch goes in equal slices that fit.
  bool backward(const AttentionBackward& op, const Tensor& scratch, int64_t slice) override {
    Shape shape = shape_of(op, true);
    shape.sequences = slice;
    Graph* graph = graph_for(shape, scratch);
    for (int64_t first = 0; graph != nullptr && first < op.sequences(); first += slice) {
      Addresses addresses = forward_addresses(op, first);
      addresses[kDOut] = op.d_out.slice_rows(first * op.length, 1).data();
      add_qkv(addresses, kDQ, op.d_qkv, op.heads, first * op.length);
      execute(*graph, std::move(addresses), scratch);
    }
    return graph != nullptr;
  }

 private:
  Graph* graph_for(const Shape& shape, const Tensor& scratch) {
    const auto [entry, is_new] = graphs_.try_emplace(shape);
    std::unique_ptr<Graph>& graph = entry->second;
    if (is_new) {
      graph = std::make_unique<Graph>();
      describe(*graph, shape);
      if (graph->build(handle_, {fe::HeurMode_t::A}).is_bad()) graph.reset();
    }
    return graph && graph->get_workspace_size() <= scratch.bytes() ? graph.get() : nullptr;
  }

  void execute(Graph& graph, Addresses addresses, const Tensor& scratch) {
    auto status = graph.execute(handle_, addresses, scratch.data());
    if (status.is_bad()) throw Error("cuDNN attention failed: " + status.get_message());
  }

  cudnnHandle_t handle_;
  std::map<Shape, std::unique_ptr<Graph>> graphs_;
};

}  // namespace
}  // namespace lmsmith::cuda

lmsmith::cuda::CudnnAttention* lmsmith_open_cudnn(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  if (cudnnCreate(&handle) != CUDNN_STATUS_SUCCESS) return nullptr;
  auto session = std::make_unique<lmsmith::cuda::Session>(handle);
  return cudnnSetStream(handle, stream) == CUDNN_STATUS_SUCCESS ? session.release() : nullptr;
}
