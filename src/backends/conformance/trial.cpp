#include "backends/conformance/trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

#include "backends/conformance/fp8_copies.h"
#include "core/fail.h"
#include "core/random.h"
#include "ops/elementwise.h"
#include "ops/tape.h"
#include "passes/adapters.h"
#include "passes/fold_mixes.h"
#include "passes/fuse.h"
#include "passes/fuse_decoding.h"
#include "passes/weight_gradients.h"
#include "runtime/executable.h"

namespace lmsmith {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr char kPoison = '\xff';  // NaN in every floating-point type
constexpr std::string_view kResultPrefix = "result.";
constexpr float kInverseTokens = 0.25F;

float noise(uint32_t stream, int64_t index) { return 2 * uniform(philox(7, index, stream, 0, 0).word[0]) - 1; }

// Skewed, as text is, so that some ids repeat often.
int32_t random_id(const Case& test, uint32_t stream, int64_t row) {
  if (row == 0) return static_cast<int32_t>(test.vocab - 1);
  return static_cast<int32_t>(static_cast<double>(test.vocab) * std::pow(noise(stream, row), 4));
}

void upload_batch(Executable& executable, const Case& test, const BatchTensors& tensors, int64_t start) {
  Batch batch(tensors);
  batch.number_from(5);
  int64_t row = 0;
  for (const int64_t length : test.lengths.empty() ? std::vector(test.sequences, test.length) : test.lengths) {
    const Batch::Rows rows = batch.add(1, length, start);
    for (int64_t i = 0; i < length; ++i, ++row) {
      rows.tokens[i] = random_id(test, 1, start * test.sequences + row);
      rows.targets[i] = token_target(test, row);
      rows.weights[i] = token_weight(row);
    }
  }
  executable.upload(tensors.buffer, batch.finish());
}

// Neither the slots nor the pages are in order.
void give_slots(Program& program, const Case& test, Pass& pass) {
  const auto descending = [&](int64_t rows, int64_t cols) {
    const Tensor tensor = program.allocate(rows, cols, DType::i32, Purpose::state);
    std::vector<int32_t> values(tensor.size());
    std::iota(values.rbegin(), values.rend(), 0);
    program.buffers.back().initial.assign(reinterpret_cast<const char*>(values.data()), tensor.bytes());
    return tensor;
  };
  pass.capacity = test.calls * test.length + 3;
  pass.slots = {descending(test.sequences, 1), pass.batch.positions,
                descending(test.sequences, ceil_div(pass.capacity, kPage))};
  pass.pages = pass.slots.page_table.size();
}

// No memory is shared, so that what an op fails to write stays poisoned. Only the libraries' large workspaces are.
MemoryPlan guarded_plan(Program& program, const Target& target) {
  MemoryPlan plan = plan_memory(program, target);
  int64_t& end = plan.device_bytes = 0;
  std::map<int64_t, int64_t> workspaces;  // the offset of each size
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    const bool shared = buffer.purpose == Purpose::scratch && buffer.bytes >= 8 * kMiB;
    plan.offsets[id] = shared ? workspaces.try_emplace(buffer.bytes, end).first->second : end;
    if (plan.offsets[id] == end) end += round_up(buffer.bytes + kGuardBytes, kBufferAlignment);
  }
  return plan;
}

Tensor guard_of(const Program& program, int32_t id) {
  return {id, DType::u8, program.buffers[id].bytes, 1, kGuardBytes};
}

void poison(Executable& executable, const Tensor& tensor) {
  executable.backend().upload(executable.address_of(tensor), std::string(tensor.bytes(), kPoison).data(),
                              tensor.bytes());
}

void poison_all(Executable& executable, const Parameters& parameters) {
  const Program& program = executable.program();
  std::set<const std::byte*> done;
  for (int32_t id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    poison(executable, guard_of(program, id));
    if (buffer.temporary() && done.insert(executable.address_of({id})).second)
      poison(executable, {id, DType::u8, 0, 1, buffer.bytes});
  }
  for (const auto& [name, tensor] : program.named) {
    if (name.starts_with(Recorder::kSlotPrefix) || name.starts_with(Recorder::kPagePrefix)) poison(executable, tensor);
  }
  for (const Parameter& parameter : parameters.list()) {
    if (parameter.gradient) poison(executable, parameter.gradient);
  }
}

// Many at a time: where programs share a GPU, each wait for it takes milliseconds.
void check_guards(Executable& executable) {
  const MemoryPlan& plan = executable.plan();
  std::string window;
  Range held;
  std::set<int64_t> checked;
  for (int32_t id = 0; id < std::ssize(executable.program().buffers); ++id) {
    if (!checked.insert(plan.offsets[id]).second) continue;
    Tensor guard = guard_of(executable.program(), id);
    const int64_t first = plan.offsets[id] + guard.offset;
    if (first + kGuardBytes > held.end) {
      held = {first, std::min(first + kMiB, plan.device_bytes)};
      window.resize(guard.cols = held.size());
      executable.download(guard, window.data());
    }
    if (window.substr(first - held.first, kGuardBytes) != std::string(kGuardBytes, kPoison))
      fail("a kernel wrote past the end of buffer {}", id);
  }
}

Results collect(Executable& executable, const Parameters& parameters, bool with_weights) {
  Results results;
  for (const auto& [name, tensor] : executable.program().named) {
    if (name.starts_with(kResultPrefix)) results[name.substr(kResultPrefix.size())] = executable.read(tensor);
  }
  for (const Parameter& p : parameters.list()) {
    if (p.gradient) results["gradient of " + p.name] = executable.read(p.padded(p.gradient));
    if (!with_weights) continue;
    results["master " + p.name] = executable.read(p.padded(p.master));
    results["working " + p.name] = executable.read(p.padded(p.working));
  }
  // Both micro-batches see the same inputs.
  std::vector<float> objective = results[results.contains("losses") ? "losses" : "output"];
  for (int64_t i = 0; i < std::ssize(objective); ++i) {
    objective[i] *= 2 * (results.contains("losses") ? kInverseTokens * token_weight(i) : noise(0, i));
  }
  results["objective"] = std::move(objective);
  return results;
}

}  // namespace

Tensor Trial::parameter(int64_t rows, int64_t cols, Role role, Init init, int64_t padding_rows) {
  const std::string name = fmt::format("parameter {} [{} x {}]", parameters_++, rows, cols);
  return recorder_.parameter({name, rows, cols, role, std::move(init), {}, padding_rows});
}

Tensor Trial::weight(int64_t outputs, int64_t inputs, int64_t padding_rows) {
  return parameter(outputs, inputs, Role::matrix, Init::normal(1 / std::sqrt(inputs)), padding_rows);
}

Tensor Trial::vector(int64_t size, double centre) {
  const uint32_t stream = 16 + parameters_;
  return parameter(1, size, Role::vector, Init::from([=](int64_t i) { return centre + noise(stream, i) / 2; }));
}

Tensor Trial::input(int64_t cols, double deviation) {
  return copy(recorder_, parameter(rows(), cols, Role::embedding, Init::normal(deviation)));
}

void Trial::result(const std::string& name, const Tensor& x) {
  Tensor& kept = recorder_.program().named[std::string(kResultPrefix) + name];
  if (!kept) kept = recorder_.program().allocate(x.rows, x.cols, DType::f32, Purpose::state);
  recorder_.emit(Convert{.in = x, .out = {kept}});
}

void Trial::output(const Tensor& x) {
  result("output", x);
  if (recorder_.pass().mode != Mode::train) return;
  if (target_ != nullptr) fold_mixes(recorder_, *target_);
  Tape tape(recorder_);
  const Tensor gradient = recorder_.like(x);
  const auto value = [&](int64_t row, int64_t col) { return noise(0, row * x.cols + col); };
  recorder_.emit(Convert{.in = recorder_.constant("gradient", x.rows, x.cols, value), .out = {gradient}});
  tape.add_gradient(x, gradient);
  tape.run();
}

void Trial::loss(const Head& head, int64_t chunk) {
  const bool training = recorder_.pass().mode == Mode::train;
  if (target_ != nullptr) fold_mixes(recorder_, *target_);
  result("losses", head_loss(recorder_, head, chunk, training ? recorder_.batch().weights : Tensor{}));
}

int32_t token_target(const Case& test, int64_t row) { return row % 7 == 3 ? kNoTarget : random_id(test, 2, row); }
float token_weight(int64_t row) { return std::array{1.0F, 0.5F, -0.75F, 1.0F, 2.0F, 0.0F}.at(row % 6); }

Results run_case(const Case& test, Backend& backend, Precision precision, const WeightSource& weights,
                 const Results* followed) {
  const bool training = test.mode == Mode::train;
  Program program{.precision = precision};
  const int64_t packed_rows = std::reduce(test.lengths.begin(), test.lengths.end());
  const int64_t head_rows = packed_rows - packed_rows / 7;  // enough for those that have targets
  Pass pass{.mode = test.mode,
            .batch = BatchTensors::allocate(program, test.sequences, test.length, packed_rows, head_rows),
            .step = program.allocate_struct(StepInput{0.5, 2, 4, 0.9F, kInverseTokens, 3, 4}),
            .result = program.allocate_struct<StepResult>(),
            .dropout = 0.25F,
            .seed = 11};
  if (test.mode == Mode::decode) give_slots(program, test, pass);
  Parameters parameters = Recorder::declared_by(
      [&](Recorder& recorder) {
        Trial trial(recorder);
        test.record(trial);
      },
      packed_rows > 0 ? 1 : test.sequences, packed_rows > 0 ? packed_rows : test.length);
  parameters = test.adapted ? test.adapted(parameters.list()) : Parameters(parameters.list(), test.frozen);
  parameters.allocate(program, training);
  for (const bool accumulate : {false, true}) {
    pass.accumulate = accumulate;
    Recorder recorder(program, parameters, pass);
    Trial trial(recorder, training ? &backend.target() : nullptr);
    test.record(trial);
    program.add_routine("micro-batch", recorder.finish());
    program.routines.back().accumulates = accumulate;
  }
  Recorder updater(program, parameters, pass);
  if (test.update) test.update(updater);
  const int update = program.add_routine("update", updater.finish());
  std::optional<Fp8Scaling> scaling;
  if (precision == Precision::fp8 && training) scaling = use_fp8(program, parameters);
  merge_weights(program, parameters);  // early, since a weight's FP8 copy is checked against the merged one
  std::optional<Fp8Copies> fp8;
  if (scaling) fp8.emplace(program, *scaling, followed);
  if (test.mode == Mode::decode) fuse_decoding(program, backend.target());
  fuse(program, backend.target());
  for (const int routine : {0, 1}) group_weight_gradients(program.routines[routine].ops, backend.target());
  if (training) measure_in_groups(program, parameters, {0, 1}, update);

  MemoryPlan plan = guarded_plan(program, backend.target());
  Executable executable(backend, std::move(program), std::move(plan));
  executable.load(parameters, weights);
  upload_batch(executable, test, pass.batch, 0);
  if (fp8) fp8->prepare(executable);
  poison_all(executable, parameters);
  executable.run(0);
  for (int64_t call = 1; test.mode == Mode::decode && call < test.calls; ++call) {
    upload_batch(executable, test, pass.batch, call * test.length);
    if (call + 1 < test.calls) executable.run(0);
  }
  for (const int routine : {1, update, update}) executable.run(routine);
  check_guards(executable);
  Results results = collect(executable, parameters, test.update != nullptr);
  if (fp8) fp8->collect(executable, results);
  return results;
}

}  // namespace lmsmith
