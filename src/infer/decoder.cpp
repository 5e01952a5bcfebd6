#include "infer/decoder.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "ops/elementwise.h"

namespace lmsmith {
namespace {

// Each reader takes this many times the tokens of the next, so that any prompt needs few passes and no padding.
constexpr int64_t kReaderRatio = 4;

}  // namespace

DecodingRoutines record_decoding(Program& program, const Parameters& parameters, const ModelConfig& model,
                                 int64_t capacity, int64_t longest_read) {
  DecodingRoutines routines{.capacity = capacity, .endless = model.recurrent()};
  int64_t length = 1;
  while (length * kReaderRatio <= std::min(capacity, longest_read)) length *= kReaderRatio;

  for (; length > 0; length /= kReaderRatio) {
    const BatchTensors batch = BatchTensors::allocate(program, 1, length);
    Recorder r(program, parameters, {.mode = Mode::decode, .batch = batch, .capacity = capacity});
    Head head = forward(r, model);
    head.hidden = head.hidden.slice_rows(length - 1, 1);
    const Tensor scores = logits(r, head);
    if (!routines.logits) routines.logits = program.allocate(1, scores.cols, DType::f32, Purpose::state);
    r.emit(Convert{.in = scores, .out = {routines.logits}});
    routines.head = head.loss;
    routines.readers.push_back({batch, program.add_routine("decode", r.finish())});
  }

  Ops forget;
  for (const auto& [name, tensor] : program.named) {
    if (name.starts_with(Recorder::kStatePrefix)) forget.emplace_back(Zero{tensor});
  }
  routines.forget = program.add_routine("forget", std::move(forget));
  return routines;
}

Decoder::Decoder(Executable& executable, DecodingRoutines routines)
    : executable_(executable), routines_(std::move(routines)), logits_(routines_.head.vocab) {}

void Decoder::reset() {
  executable_.run(routines_.forget);
  window_.clear();
  passed_ = 0;
  has_slid_ = false;
}

std::span<const float> Decoder::read(std::span<const Token> tokens) {
  for (const Token id : tokens) {
    if (id >= 0 && id < routines_.head.vocab) continue;
    refuse("the prompt has token {}, but the model has only {} ids; use text that it was trained on", id,
           routines_.head.vocab);
  }
  if (routines_.endless) passed_ += std::ssize(std::exchange(window_, {}));
  int64_t position = std::ssize(window_);
  window_.insert(window_.end(), tokens.begin(), tokens.end());
  if (!routines_.endless && std::ssize(window_) > capacity()) {
    const int64_t kept = std::clamp(std::ssize(tokens), (capacity() + 1) / 2, capacity());
    window_.erase(window_.begin(), window_.end() - kept);
    executable_.run(routines_.forget);
    position = 0;
    has_slid_ = true;
  }
  catch_up(position);

  executable_.download(routines_.logits.slice(0, routines_.head.vocab), logits_.data());
  if (const float cap = routines_.head.soft_cap; cap != 0) {
    for (float& logit : logits_) logit = cap * std::tanh(logit / cap);
  }
  return logits_;
}

void Decoder::catch_up(int64_t position) {
  for (const auto& [tensors, routine] : routines_.readers) {
    for (const int64_t length = tensors.length; position + length <= std::ssize(window_); position += length) {
      Batch batch(tensors);
      std::copy_n(window_.begin() + position, length, batch.add(1, length, passed_ + position).tokens.begin());
      executable_.upload(tensors.buffer, batch.finish());
      executable_.run(routine);
    }
  }
}

}  // namespace lmsmith
