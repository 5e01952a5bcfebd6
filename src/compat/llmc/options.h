// The settings of a run of `lmsmith llmc`, with the flags and defaults of llm.c's train_gpt2cu.
#pragma once

#include <cstdint>
#include <string>

#include "backends/device.h"

namespace lmsmith::llmc {

struct Options {
  std::string train_pattern = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin";  // -i
  std::string val_pattern = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin";      // -j
  std::string model = "gpt2_124M_bf16.bin";                                           // -e

  std::string out;          // -o
  int64_t resume = 0;       // -y
  int64_t save_every = 0;   // -n
  int64_t keep = 0;         // -nk
  int64_t major_every = 0;  // -nm

  int64_t rows = 4;          // -b
  int64_t length = 1024;     // -t
  int64_t step_tokens = -1;  // -d
  int64_t steps = -1;        // -x
  int64_t overfit = 0;       // -a

  std::string schedule = "cosine";  // -k
  double rate = 3e-4;               // -l
  int64_t warmup = 0;               // -u
  double final_fraction = 1;        // -q
  double weight_decay = 0;          // -c
  double skip_loss_z = 0;           // -sl
  double skip_norm_z = 0;           // -sg

  int64_t val_every = 20;      // -v
  int64_t val_batches = 20;    // -m
  int64_t sample_every = 20;   // -s
  int64_t sample_length = 64;  // -g
  int64_t hellaswag = 0;       // -h

  int64_t tf32 = 1;            // -f
  int64_t master_weights = 1;  // -w
  int64_t gelu_fusion = 0;     // -ge
  int64_t recompute = 1;       // -r
  int64_t status_every = -1;   // -lg

  int64_t zero = 0;                  // -z
  std::string start_method = "mpi";  // -pi
  int64_t processes = 1;             // -pn
  int64_t rank = 0;                  // -pr
  int64_t gpus_per_node = 8;         // -pg
  std::string server;                // -ps
  std::string shared_folder;         // -pf

  // llm.c has no flags for these.
  DeviceOptions device;
  double timeout = dist::kUsualTimeout;
  std::string hellaswag_file = "dev/data/hellaswag/hellaswag_val.bin";
  bool force = false;
};

}  // namespace lmsmith::llmc
