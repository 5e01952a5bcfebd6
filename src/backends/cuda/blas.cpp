#include "backends/cuda/blas.h"

#include <algorithm>

#include "backends/cuda/handles.h"
#include "core/fail.h"
#include "core/random.h"
#include "io/log.h"

namespace lmsmith::cuda {
namespace {

constexpr int kCandidates = 8;

void check_blas(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt failed with status {} while {}; `lmsmith doctor` checks the libraries", static_cast<int>(status),
         what);
}

cudaDataType_t library_type(DType dtype) {
  switch (dtype) {
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

uint32_t alignment_of(const Tensor& tensor, int64_t batch) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.address) | (batch > 1 ? tensor.bytes() / batch : 0) | 16;
  return bits & -bits;
}

// Everything that the choice of an algorithm depends on.
std::string key_of(const Matmul& op, const Tensor& workspace, bool tf32) {
  return fmt::format("{}x{}x{}x{} {}{} {} {} {}{}{}{} aligned {} {} {} in {}", op.batch, op.m(), op.n(), op.k(),
                     op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', name_of(op.a.dtype), name_of(op.b.dtype),
                     name_of(op.out.dtype), op.bias ? " bias" : "", op.residual ? " residual" : "", tf32 ? " tf32" : "",
                     alignment_of(op.a, op.batch), alignment_of(op.b, op.batch),
                     std::min(alignment_of(op.out, op.batch), alignment_of(op.residual, op.batch)), workspace.bytes());
}

// Zeros draw less power than data does, and would favour other algorithms.
Memory random_like(Tensor& tensor) {
  if (!tensor) return {};
  Memory memory = allocate_on_device(tensor.bytes());
  tensor.address = memory.get();
  int64_t filled = std::min<int64_t>(tensor.size(), 65521);
  std::string pattern(filled * size_of(tensor.dtype), 0);
  for (int64_t i = 0; i < filled; ++i)
    store_element(pattern.data(), tensor.dtype, i, uniform(philox(0, i, 0, 0, 0).word[0]) - 0.5F);
  check(cudaMemcpy(tensor.address, pattern.data(), pattern.size(), cudaMemcpyDefault), "tuning");
  for (; filled < tensor.size(); filled *= 2) {
    const Tensor next = tensor.slice(filled, std::min(filled, tensor.size() - filled));
    check(cudaMemcpy(next.address, tensor.address, next.bytes(), cudaMemcpyDefault), "tuning");
  }
  return memory;
}

}  // namespace

// The library's matrices are column-major, so it is asked for out^T = B^T A^T.
class Blas::Plan {
 public:
  Plan(cublasLtHandle_t handle, const Matmul& op, const Tensor& workspace, bool tf32)
      : handle_(handle),
        a_(layout_of(op.a, op.batch)),
        b_(layout_of(op.b, op.batch)),
        out_(layout_of(op.out, op.batch)) {
    cublasLtMatmulDesc_t product = nullptr;
    check_blas(cublasLtMatmulDescCreate(&product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "describing a product");
    product_.reset(product);
    set(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (op.bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The tensor cores' own sums keep about 14 bits, which is too few only for the long sums over tokens or ids.
    if (op.a_scale)
      set(CUBLASLT_MATMUL_DESC_FAST_ACCUM,
          static_cast<int8_t>(op.out.dtype != DType::f32 && op.k() <= kLongestFastFp8Sum));
    point_at(op);
    find_candidates(op, workspace);
  }

  void run(const Matmul& op, const Tensor& workspace, cudaStream_t stream) {
    point_at(op);
    const float beta = op.residual ? op.residual_scale : 0;
    check_blas(cublasLtMatmul(handle_, product_.get(), &op.scale, op.b.data(), b_.get(), op.a.data(), a_.get(), &beta,
                              (op.residual ? op.residual : op.out).data(), out_.get(), op.out.data(), out_.get(),
                              &candidates[chosen].algo, workspace.data(), workspace.bytes(), stream),
               "multiplying matrices");
  }

  std::vector<cublasLtMatmulHeuristicResult_t> candidates;
  size_t chosen = 0;
  bool tuned = false;

 private:
  using Layout = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static Layout layout_of(const Tensor& tensor, int64_t batch) {
    cublasLtMatrixLayout_t made = nullptr;
    check_blas(
        cublasLtMatrixLayoutCreate(&made, library_type(tensor.dtype), tensor.cols, tensor.rows / batch, tensor.cols),
        "describing a matrix");
    Layout layout(made);
    if (batch == 1) return layout;
    const auto count = static_cast<int32_t>(batch);
    const int64_t stride = tensor.size() / batch;
    check_blas(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count),
               "describing a batch");
    check_blas(
        cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride),
        "describing a batch");
    return layout;
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    check_blas(
        cublasLtMatmulDescSetAttribute(product_.get(), attribute, static_cast<const void*>(&value), sizeof(Value)),
        "describing a product");
  }

  void point_at(const Matmul& op) {
    if (op.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data());
    if (op.b_scale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.b_scale.data());
    if (op.a_scale) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.a_scale.data());
  }

  void find_candidates(const Matmul& op, const Tensor& workspace) {
    cublasLtMatmulPreference_t made = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&made), "choosing an algorithm");
    const Handle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(made);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(made, attribute, &value, sizeof value), "choosing an algorithm");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(workspace.bytes()));
    // A split sum must be joined in fp32, and in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(op.b, op.batch));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(op.a, op.batch));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(op.residual ? op.residual : op.out, op.batch));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(op.out, op.batch));
    int found = 0;
    candidates.resize(kCandidates);
    cublasLtMatmulAlgoGetHeuristic(handle_, product_.get(), b_.get(), a_.get(), out_.get(), out_.get(), made,
                                   kCandidates, candidates.data(), &found);
    candidates.resize(found);
    if (found == 0)
      fail("cuBLASLt has no algorithm for the product {}; try another --precision", key_of(op, workspace, false));
  }

  cublasLtHandle_t handle_;
  Layout a_, b_, out_;
  Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> product_;
};

Blas::Blas(const std::string& gpu) : table_(fmt::format("{} cublaslt {}", gpu, cublasLtGetVersion())) {
  check_blas(cublasLtCreate(&handle_), "starting");
}
Blas::~Blas() { cublasLtDestroy(handle_); }

Blas::Plan& Blas::plan_for(const Matmul& op, const Tensor& workspace, bool tf32) {
  std::unique_ptr<Plan>& plan = plans_[key_of(op, workspace, tf32)];
  if (!plan) plan = std::make_unique<Plan>(handle_, op, workspace, tf32);
  return *plan;
}

void Blas::multiply(const Matmul& op, const Tensor& workspace, const Context& context) {
  plan_for(op, workspace, context.tf32).run(op, workspace, context.stream);
}

void Blas::tune(const Matmul& op, const Tensor& workspace, const Context& context) {
  Plan& plan = plan_for(op, workspace, context.tf32);
  if (std::exchange(plan.tuned, true)) return;
  plan.chosen = table_.choose(key_of(op, workspace, context.tf32), plan.candidates.size(),
                              [&] { return fastest_of(plan, op, workspace, context); });
}

size_t Blas::fastest_of(Plan& plan, const Matmul& op, const Tensor& workspace, const Context& context) {
  constexpr int kRounds = 3;
  constexpr int kRepeats = 4;
  Matmul trial = op;
  const std::array memory{random_like(trial.a), random_like(trial.b), random_like(trial.out)};
  if (op.residual == op.out) trial.residual = trial.out;
  check(cudaDeviceSynchronize(), "tuning");

  std::vector<double> seconds(plan.candidates.size());
  for (int round = 0; round <= kRounds; ++round) {  // the first only loads the kernels
    Stopwatch stopwatch(context.stream);
    for (plan.chosen = 0; plan.chosen < seconds.size(); ++plan.chosen) {
      for (int i = 0; i < kRepeats; ++i) plan.run(trial, workspace, context.stream);
      stopwatch.lap();
    }
    const std::vector<double> laps = stopwatch.laps();
    for (size_t i = 0; round > 0 && i < laps.size(); ++i) seconds[i] += laps[i] / (kRounds * kRepeats);
  }
  const size_t fastest = std::ranges::min_element(seconds) - seconds.begin();
  notice("{}: algorithm {} takes {:.1f} us, and the heuristic's {:.1f} us", key_of(op, workspace, context.tf32),
         fastest, 1e6 * seconds[fastest], 1e6 * seconds[0]);
  return fastest;
}

}  // namespace lmsmith::cuda
