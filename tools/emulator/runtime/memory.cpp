// Memory: a device's, pinned, managed, and the pages of expandable segments.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <list>

#include "machine.h"

namespace {
constexpr size_t kPage = 2 << 20;

struct Pages {
  size_t size;
  int device;
};

// Managed allocations that are on a device, the least recently used first.
auto& resident = *new std::list<char*>;

double resident_bytes(int device) {
  double bytes = 0;
  for (char* each : resident)
    if (range_of(each).device == device) bytes += range_of(each).size;
  return bytes;
}

double free_bytes(int device) {
  return machine.card - machine.devices[device].used - resident_bytes(device);
}

// Managed memory gives way to any other use, and goes back to the host.
void evict_for(size_t size, int device) {
  double lacking = size - free_bytes(device);
  for (auto each = resident.begin(); each != resident.end() && lacking > 0;) {
    Range range = range_of(*each);
    if (range.device != device) {
      ++each;
      continue;
    }
    Stream& stream = machine.devices[device].default_stream;
    cross_the_link(stream, false, range.size, machine.link_rate);
    lacking -= range.size;
    each = resident.erase(each);
  }
}

bool take(size_t size, int device) {
  if (machine.devices[device].used + size > machine.card) return false;
  evict_for(size, device);
  machine.devices[device].used += size;
  machine.counts.used += size;
  return true;
}

void give_back(size_t size, int device) {
  machine.devices[device].used -= size;
  machine.counts.used -= size;
}

char* reserve(size_t size, cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = (char*)mmap(nullptr, size + kPage, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) {
    perror("the emulated GPU needs address space, and so no ulimit -v");
    abort();
  }
  start += -size_t(start) % kPage;  // the slack is address space only
  machine.ranges[start] = {size, type, current_device};
  return start;
}

Range release(char* start) {
  finish_all_copies();
  Range range = range_of(start);
  // Freeing waits for the kernels that used it, so none can race with its next use.
  auto is_within = [&](const Access& a) { return size_t(a.start - start) < range.size; };
  for (Stream* each : machine.streams) std::erase_if(each->accesses, is_within);
  if (machine.ranges.erase(start)) munmap(start, range.size);
  resident.remove(start);
  return range;
}
}  // namespace

Range range_of(const void* pointer) {
  auto found = machine.ranges.upper_bound((char*)pointer);
  if (found != machine.ranges.begin()) {
    auto& [start, range] = *--found;
    if (pointer < start + range.size) return range;
  }
  return {0, cudaMemoryTypeUnregistered, 0};
}

API(cudaMalloc, void** out, size_t size) {
  Lock lock;
  if (!take(size, current_device)) return last_error = cudaErrorMemoryAllocation;
  *out = reserve(size, cudaMemoryTypeDevice);
  return cudaSuccess;
}
API(cudaFree, char* start) {
  Lock lock;
  Range range = release(start);
  if (range.type == cudaMemoryTypeDevice) give_back(range.size, range.device);
  return cudaSuccess;
}
API(cudaMemGetInfo, size_t* free, size_t* total) {
  Lock lock;
  *free = std::max(free_bytes(current_device), 0.0), *total = machine.card;
  return cudaSuccess;
}
API(cudaPointerGetAttributes, cudaPointerAttributes* out, void* pointer) {
  Lock lock;
  Range range = range_of(pointer);
  *out = {range.type, range.device, pointer, pointer};
  return cudaSuccess;
}
API(cuPointerGetAttribute, void** out, int, void* pointer) {
  Lock lock;
  *out = pointer;
  return range_of(pointer).type ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
NOTHING(cuPointerGetAttributes)

API(cudaHostAlloc, void** out, size_t size) {
  Lock lock;
  machine.counts.pinned += size;
  *out = reserve(size, cudaMemoryTypeHost);
  return cudaSuccess;
}
API(cudaFreeHost, char* start) {
  Lock lock;
  machine.counts.pinned -= release(start).size;
  return cudaSuccess;
}
API(cudaHostRegister, char* start, size_t size) {
  Lock lock;
  if (range_of(start).type || range_of(start + size - 1).type)
    return last_error = cudaErrorHostMemoryAlreadyRegistered;
  machine.counts.pinned += size;
  machine.ranges[start] = {size, cudaMemoryTypeHost, current_device};
  return cudaSuccess;
}
API(cudaHostUnregister, char* start) {
  Lock lock;
  if (!machine.ranges.count(start)) return last_error = cudaErrorHostMemoryNotRegistered;
  finish_all_copies();
  machine.counts.pinned -= range_of(start).size;
  machine.ranges.erase(start);
  return cudaSuccess;
}
API(cudaHostGetDevicePointer, void** out, void* pointer) {
  *out = pointer;
  return cudaSuccess;
}

API(cudaMallocManaged, void** out, size_t size) {
  Lock lock;
  *out = reserve(size, cudaMemoryTypeManaged);
  return cudaSuccess;
}
// An allocation moves whole, and only when it is prefetched, as bitsandbytes does.
API(cudaMemPrefetchAsync, char* start, size_t, cudaMemLocation place, int, void* stream) {
  Lock lock;
  Range range = range_of(start);
  bool is_wanted = place.type == cudaMemLocationTypeDevice;
  bool was_resident = resident.remove(start);
  if (is_wanted && !was_resident) evict_for(range.size, range.device);
  if (is_wanted != was_resident)
    cross_the_link(stream_of(stream), is_wanted, range.size, machine.link_rate);
  if (is_wanted) resident.push_back(start);
  return cudaSuccess;
}

API(cuMemAddressReserve, char** out, size_t size) {
  Lock lock;
  return mprotect(*out = reserve(size, cudaMemoryTypeDevice), size, PROT_NONE);
}
API(cuMemAddressFree, char* start) {
  Lock lock;
  release(start);
  return CUDA_SUCCESS;
}
API(cuMemCreate, Pages** handle, size_t size, CUmemAllocationProp* how) {
  Lock lock;
  if (!take(size, how->location.id)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = new Pages{size, how->location.id};
  return CUDA_SUCCESS;
}
API(cuMemRelease, Pages* handle) {
  Lock lock;
  give_back(handle->size, handle->device);
  delete handle;
  return CUDA_SUCCESS;
}
API(cuMemMap, void* start, size_t size) {
  return mprotect(start, size, PROT_READ | PROT_WRITE);
}
API(cuMemUnmap, void* start, size_t size) {
  Lock lock;
  finish_all_copies();
  return madvise(start, size, MADV_DONTNEED) | mprotect(start, size, PROT_NONE);
}
GIVES(cuMemGetAllocationGranularity, size_t, kPage)
NOTHING(cuMemSetAccess)

// With GPU_HOST_GIB, the machine says that it has that much memory, less what is pinned.
API(open64, const char* path, int flags, int mode) {
  double total = strcmp(path, "/proc/meminfo") ? 0 : setting("GPU_HOST_GIB", 0) * (1 << 20);
  if (!total) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  int file = memfd_create("meminfo", 0);
  double free = total - machine.counts.pinned / 1024;
  const char* text = "MemTotal: %.0f kB\nMemFree: %.0f kB\nMemAvailable: %.0f kB\n";
  dprintf(file, text, total, free, free);
  lseek(file, 0, SEEK_SET);
  return file;
}
