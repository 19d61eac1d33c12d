// Streams, events and copies: their clock, and the order of their work.
//
// A kernel gets its values as it is launched. A copy to or from pinned memory is late:
// it happens only once something that is ordered after it runs, or the host waits for it.
// So a missing wait for a copy reads old bytes, or overwrites the copy's source. A copy
// that does not itself wait for a kernel on its bytes would be early, and delivers NaN.
#include <algorithm>
#include <cstring>
#include <ctime>

#include "machine.h"

namespace {
constexpr double kLaunch = 3e-6, kLeastCopy = 5e-6;  // seconds
constexpr size_t kAccessesKept = 4096;
// The driver stages a pageable source up to this size, and the host does not wait.
constexpr size_t kStaged = 65536;

struct Event {
  double time = 0;
  Order order;
};

struct Copy {
  void* to;
  const void* from;
  size_t size;
  bool is_early;
  Stream* stream;
  uint64_t tick;
};

uint64_t ticks;
Order& host_order = *new Order;
auto& late_copies = *new std::deque<Copy>;

void merge(Order& into, const Order& other) {
  for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

bool has_passed(const Order& order, Stream* stream, uint64_t tick) {
  auto found = order.find(stream);
  return found != order.end() && tick <= found->second;
}

uint64_t next_tick(Stream& stream) { return stream.order[&stream] = ++ticks; }

void perform(const Copy& copy) {
  double began = now();
  if (copy.is_early) memset(copy.to, 0xFF, copy.size);
  else memmove(copy.to, copy.from, copy.size);
  machine.clock_offset -= now() - began;
}

void finish_copies(const Order& order) {
  for (auto copy = late_copies.begin(); copy != late_copies.end();) {
    if (!has_passed(order, copy->stream, copy->tick)) {
      ++copy;
      continue;
    }
    perform(*copy);
    copy = late_copies.erase(copy);
  }
}

bool overlaps(const Access& access, const void* start, size_t size) {
  return access.start < (const char*)start + size && start < access.start + access.size;
}

bool is_early(Stream& stream, const void* to, const void* from, size_t size) {
  for (Stream* other : machine.streams) {
    for (auto each = other->accesses.rbegin(); each != other->accesses.rend(); ++each) {
      if (has_passed(stream.order, other, each->tick)) break;
      if (has_passed(host_order, other, each->tick)) break;
      if (overlaps(*each, to, size)) return true;
      if (each->writes && overlaps(*each, from, size)) return true;
    }
  }
  return false;
}

int host_learns_of(const Order& order) {
  merge(host_order, order);
  finish_copies(order);
  return cudaSuccess;
}

int host_waits(double time, const Order& order) {
  double wait = std::max(time - now(), 0.0);
  machine.clock_offset += wait;
  machine.counts.waited += wait;
  machine.counts.waits++;
  return host_learns_of(order);
}

int query(double time, const Order& order) {
  return time <= now() ? host_learns_of(order) : cudaErrorNotReady;
}
}  // namespace

double now() {
  timespec time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return (time.tv_sec + time.tv_nsec * 1e-9) * machine.host_speed + machine.clock_offset;
}

Stream& stream_of(void* handle) {
  bool is_default = size_t(handle) <= size_t(cudaStreamPerThread);
  return is_default ? machine.devices[current_device].default_stream : *(Stream*)handle;
}

void take_time(Stream& stream, double seconds) {
  stream.end = std::max(stream.end, now()) + seconds;
}

void cross_the_link(Stream& stream, bool is_to_device, double bytes, double rate) {
  double& free = machine.devices[stream.device].link_free[is_to_device];
  (is_to_device ? machine.counts.to_device : machine.counts.to_host) += bytes;
  stream.end = std::max(stream.end, free);
  take_time(stream, kLeastCopy + bytes / rate);
  free = stream.end;
}

int launch(void* handle, double seconds) {
  Lock lock;
  Stream& stream = stream_of(handle);
  finish_copies(stream.order);
  machine.counts.launches++;
  machine.counts.busy += seconds;
  machine.clock_offset += kLaunch * machine.host_speed;
  take_time(stream, seconds);
  return cudaSuccess;
}

void finish_all_copies() {
  for (Stream* each : machine.streams) finish_copies(each->order);
}

extern "C" {
void gpu_counts(double* out) {
  Lock lock;
  memcpy(out, &machine.counts, sizeof(Counts));
  out[sizeof(Counts) / sizeof(double)] = now();
}

double gpu_launches() { return machine.counts.launches; }
double gpu_largest_value() { return machine.largest_value; }
void gpu_limit_values(double bytes) { machine.largest_value = bytes; }

// The host spent this long on values, which a GPU would have computed.
void gpu_uncount(double seconds) {
  Lock lock;
  machine.clock_offset -= seconds * machine.host_speed;
}

void gpu_launch(void* stream) { launch(stream); }

// Call it before a kernel's values are computed.
void gpu_catch_up(void* stream) {
  Lock lock;
  finish_copies(stream_of(stream).order);
}

// A kernel takes as long as its FLOPs or its bytes.
void gpu_work(void* stream, double flops, double bytes) {
  Lock lock;
  double seconds = std::max(flops / machine.flop_rate, bytes / machine.memory_rate);
  machine.counts.busy += seconds;
  take_time(stream_of(stream), seconds);
}

// A kernel touches `bytes` within this extent. The host's memory is read over the link.
void gpu_touch(void* handle, const char* start, size_t extent, double bytes, bool writes) {
  Lock lock;
  Stream& stream = stream_of(handle);
  if (stream.accesses.size() == kAccessesKept) stream.accesses.pop_front();
  stream.accesses.push_back({start, extent, writes, next_tick(stream)});
  if (machine.counts.pinned && range_of(start).type == cudaMemoryTypeHost) {
    machine.counts.mapped += bytes;
    take_time(stream, bytes / machine.link_rate);
  }
}
}

API(cudaMemcpyAsync, void* to, void* from, size_t size, int, void* handle) {
  Lock lock;
  Stream& stream = stream_of(handle);
  Range target = range_of(to), source = range_of(from);
  bool is_up = target.type == cudaMemoryTypeDevice;
  bool is_down = source.type == cudaMemoryTypeDevice;
  bool is_pinned = is_up != is_down && (is_up ? source : target).type == cudaMemoryTypeHost;
  Copy copy{to, from, size, is_early(stream, to, from, size), &stream, next_tick(stream)};
  if (size <= machine.largest_value) late_copies.push_back(copy);
  if (!is_pinned) finish_copies(stream.order);

  if (is_up && is_down && target.device == source.device)
    return launch(handle, kLeastKernel + 2 * size / machine.memory_rate);
  if (is_up == is_down) {
    take_time(stream, size / machine.link_rate);
    return cudaSuccess;
  }
  cross_the_link(stream, is_up, size, machine.link_rate / (is_pinned ? 1 : 2));
  if (!is_pinned && (is_down || size > kStaged)) {
    host_waits(stream.end, stream.order);
    machine.counts.waits--;  // PyTorch then waits for the stream, which counts
  }
  return cudaSuccess;
}
API(cudaMemcpyPeerAsync, void* to, int, void* from, int, size_t size, void* stream) {
  return emulated_cudaMemcpyAsync(to, from, size, 0, stream);
}
API(cudaMemcpy, void* to, void* from, size_t size) {
  Lock lock;
  emulated_cudaMemcpyAsync(to, from, size, 0, nullptr);
  return host_waits(stream_of(nullptr).end, stream_of(nullptr).order);
}
API(cudaMemsetAsync, void* to, int value, size_t size, void* stream) {
  launch(stream, kLeastKernel + size / machine.memory_rate);
  if (size <= machine.largest_value) memset(to, value, size);
  return cudaSuccess;
}
API(cudaMemset, void* to, int value, size_t size) {
  return emulated_cudaMemsetAsync(to, value, size, nullptr);
}

API(cudaStreamCreate, Stream** out) {
  Lock lock;
  machine.streams.push_back(*out = new Stream{current_device});
  return cudaSuccess;
}
API(cudaStreamCreateWithFlags, Stream** out) { return emulated_cudaStreamCreate(out); }
API(cudaStreamCreateWithPriority, Stream** out) { return emulated_cudaStreamCreate(out); }
API(cudaStreamWaitEvent, void* handle, Event* event) {
  Lock lock;
  Stream& stream = stream_of(handle);
  stream.end = std::max(stream.end, event->time);
  merge(stream.order, event->order);
  return cudaSuccess;
}
API(cudaStreamQuery, void* stream) {
  Lock lock;
  return query(stream_of(stream).end, stream_of(stream).order);
}
API(cudaStreamSynchronize, void* stream) {
  Lock lock;
  return host_waits(stream_of(stream).end, stream_of(stream).order);
}
API(cudaDeviceSynchronize) {
  Lock lock;
  Event all;
  for (Stream* each : machine.streams) {
    if (each->device != current_device) continue;
    all.time = std::max(all.time, each->end);
    merge(all.order, each->order);
  }
  return host_waits(all.time, all.order);
}
API(cudaStreamIsCapturing, void*, int* status) { return *status = 0; }
API(cudaStreamGetCaptureInfo, void*, int* status) { return *status = 0; }
API(cudaStreamGetPriority, void*, int* priority) { return *priority = 0; }
API(cudaDeviceGetStreamPriorityRange, int* least, int* most) {
  *least = 0, *most = -3;
  return cudaSuccess;
}
API(cudaStreamBeginCapture) { return last_error = cudaErrorNotSupported; }
NOTHING(cudaStreamDestroy)
NOTHING(cudaThreadExchangeStreamCaptureMode)

GIVES(cudaEventCreate, Event*, new Event)
GIVES(cudaEventCreateWithFlags, Event*, new Event)
API(cudaEventDestroy, Event* event) {
  delete event;
  return cudaSuccess;
}
API(cudaEventRecord, Event* event, void* stream) {
  Lock lock;
  *event = {std::max(stream_of(stream).end, now()), stream_of(stream).order};
  return cudaSuccess;
}
API(cudaEventRecordWithFlags, Event* event, void* stream) {
  return emulated_cudaEventRecord(event, stream);
}
API(cudaEventQuery, Event* event) {
  Lock lock;
  return query(event->time, event->order);
}
API(cudaEventSynchronize, Event* event) {
  Lock lock;
  return host_waits(event->time, event->order);
}
API(cudaEventElapsedTime, float* milliseconds, Event* start, Event* end) {
  *milliseconds = (end->time - start->time) * 1e3;
  return cudaSuccess;
}
