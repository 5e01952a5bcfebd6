// Owners of CUDA's resources, for host code.
#pragma once

#include <memory>
#include <type_traits>
#include <vector>

#include "backends/cuda/context.h"

namespace lmsmith::cuda {

template <auto kDestroy>
struct Destroyer {
  template <class Pointer>
  void operator()(Pointer pointer) const {
    kDestroy(pointer);
  }
};

template <class Pointer, auto kDestroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<kDestroy>>;

using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using Stream = Handle<cudaStream_t, cudaStreamDestroy>;

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

// Its kernels' blocks do not queue behind those of other streams.
inline Stream make_urgent_stream() {
  int least = 0;
  int most = 0;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetStreamPriorityRange(&least, &most), "creating a stream");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, most), "creating a stream");
  return Stream(stream);
}

inline Memory allocate_on_device(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating memory");
  return {static_cast<std::byte*>(memory), cudaFree};
}

// Kernels can use the same address.
inline Memory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocating pinned host memory");
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

// Times stretches of a stream's work without making it wait.
class Stopwatch {
 public:
  explicit Stopwatch(cudaStream_t stream) : stream_(stream) { lap(); }

  void lap() {
    marks_.push_back(make_event(cudaEventDefault));
    check(cudaEventRecord(marks_.back().get(), stream_), "timing");
  }

  // In seconds. It waits for the stream.
  std::vector<double> laps() const {
    check(cudaStreamSynchronize(stream_), "running kernels");
    std::vector<double> seconds;
    for (size_t i = 1; i < marks_.size(); ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, marks_[i - 1].get(), marks_[i].get()), "timing");
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

 private:
  cudaStream_t stream_;
  std::vector<Event> marks_;
};

}  // namespace lmsmith::cuda
