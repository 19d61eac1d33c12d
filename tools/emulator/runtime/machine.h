// The state of the emulated machine, which the files beside this one share.
//
// Together they stand for CUDA's runtime, its driver, NVML and cuBLAS, and are preloaded
// under a CUDA build of PyTorch. A device's memory is host memory that is reserved and
// not touched. Kernels do nothing but take time; ../values.cpp supplies their results.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

// Definitions have C names and loose signatures: on x86-64 a callee may ignore arguments.
#define API(name, ...)                                    \
  extern "C" int emulated_##name(__VA_ARGS__) asm(#name); \
  int emulated_##name(__VA_ARGS__)
#define NOTHING(name) API(name) { return 0; }
#define UNSUPPORTED(name) API(name) { return 3; }
#define GIVES(name, type, value) API(name, type* out) { *out = value; return 0; }
#define HANDLE(name) GIVES(name, void*, calloc(1, 64))

inline double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

constexpr double kLeastKernel = 2e-6;  // seconds

struct Stream;

// For each stream, the tick of its latest work that is known to come earlier.
using Order = std::map<Stream*, uint64_t>;

struct Access {
  const char* start;
  size_t size;
  bool writes;
  uint64_t tick;
};

struct Stream {
  int device;
  double end = 0;  // of its work, on the clock
  Order order;
  std::deque<Access> accesses;  // the latest, by its kernels
};

struct Device {
  Stream default_stream;
  double used = 0;
  double link_free[2] = {};  // when each direction is, to the host and from it
};

struct Range {
  size_t size;
  cudaMemoryType type;
  int device;
};

// `emulated.Counts` reads these in this order.
struct Counts {
  double launches, waits, to_host, to_device, busy, used, pinned, waited, mapped;
};

struct Machine {
  const double card = setting("GPU_GIB", 80) * (1 << 30);
  const double link_rate = setting("GPU_LINK_GBS", 25) * 1e9;
  const double memory_rate = setting("GPU_MEMORY_GBS", 2400) * 1e9;
  const double flop_rate = setting("GPU_TFLOPS", 680) * 1e12;
  double largest_value = setting("GPU_VALUE_BYTES", 1e18);
  // At 0 the host is infinitely quick, and times repeat exactly.
  const double host_speed = setting("GPU_HOST_TIME", 1);

  std::recursive_mutex mutex;
  std::vector<Device> devices{size_t(setting("GPU_COUNT", 1))};
  std::vector<Stream*> streams;
  std::map<char*, Range> ranges;
  Counts counts{};
  double clock_offset = 0;

  Machine() {
    for (size_t index = 0; index < devices.size(); index++) {
      devices[index].default_stream.device = index;
      streams.push_back(&devices[index].default_stream);
    }
  }
};

// It is never destroyed, since libraries call CUDA as the process exits.
inline Machine& machine = *new Machine;
inline thread_local int current_device;
inline thread_local cudaError_t last_error;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(machine.mutex) {}
};

// streams.cpp
double now();
Stream& stream_of(void* handle);
void take_time(Stream& stream, double seconds);
void cross_the_link(Stream& stream, bool is_to_device, double bytes, double rate);
int launch(void* stream, double seconds = kLeastKernel);
void finish_all_copies();

// memory.cpp
Range range_of(const void* pointer);
