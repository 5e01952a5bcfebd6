// Reading a text piece by piece, with what came before held on the device, to get the next token's logits.
#pragma once

#include <span>
#include <vector>

#include "models/model.h"
#include "runtime/executable.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct DecodingRoutines {
  struct Reader {
    BatchTensors batch;
    int routine;
  };
  std::vector<Reader> readers;  // the longest first, for the prefill; the last reads one token
  int forget = -1;              // the routine that clears the state
  int64_t capacity = 0;
  bool endless = false;  // a recurrent model, whose caches are rings, never has to read anything again
  LossShape head;
  Tensor logits;  // [1, padded vocabulary] f32
};

// `capacity` is the positions that the KV cache holds, and `longest_read` the most tokens that one pass takes.
DecodingRoutines record_decoding(Program& program, const Parameters& parameters, const ModelConfig& model,
                                 int64_t capacity, int64_t longest_read);

class Decoder {
 public:
  Decoder(Executable& executable, DecodingRoutines routines);

  int64_t capacity() const { return routines_.capacity; }
  bool has_slid() const { return has_slid_; }

  void reset();
  // The logits of the token after these. When the cache is full the window slides: its newer half is read again.
  std::span<const float> read(std::span<const Token> tokens);

 private:
  void catch_up(int64_t position);

  Executable& executable_;
  DecodingRoutines routines_;
  std::vector<Token> window_;
  int64_t passed_ = 0;  // the tokens before the window that the state still holds
  std::vector<float> logits_;
  bool has_slid_ = false;
};

}  // namespace lmsmith
