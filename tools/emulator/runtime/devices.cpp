// What the devices say of themselves. They pose as A100s, so that attention is
// FlashAttention and not cuDNN's.
#include <dlfcn.h>

#include <cstring>

#include "machine.h"

namespace {
int attribute(int which) {
  static const std::map<int, int> values{
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, 2147483647},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrClockRate, 1410000},
      {cudaDevAttrMultiProcessorCount, 108},
      {cudaDevAttrCanMapHostMemory, 1},
      {cudaDevAttrMemoryClockRate, 1593000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrL2CacheSize, 40 << 20},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrUnifiedAddressing, 1},
      {cudaDevAttrComputeCapabilityMajor, 8},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 167936},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrManagedMemory, 1},
      {cudaDevAttrConcurrentManagedAccess, 1},
      {cudaDevAttrCanUseHostPointerForRegisteredMem, 1},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 166912},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
  };
  auto found = values.find(which);
  return found == values.end() ? 0 : found->second;
}
}  // namespace

GIVES(cudaGetDeviceCount, int, machine.devices.size())
GIVES(cuDeviceGetCount, int, machine.devices.size())
GIVES(cudaGetDevice, int, current_device)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuCtxGetCurrent, void*, &machine)
GIVES(cuDevicePrimaryCtxRetain, void*, &machine)
GIVES(cuCtxGetLimit, size_t, 1 << 30)
NOTHING(cuInit)
NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSetLimit)
API(cuDeviceGet, int* out, int index) {
  *out = index;
  return CUDA_SUCCESS;
}
API(cudaSetDevice, int index) {
  if (size_t(index) >= machine.devices.size()) return last_error = cudaErrorInvalidDevice;
  current_device = index;
  return cudaSuccess;
}
// As on consumer cards, copies between devices go over the link.
GIVES(cudaDeviceCanAccessPeer, int, 0)
API(cuDevicePrimaryCtxGetState, int, int* flags, int* is_active) {
  *flags = 0, *is_active = 1;
  return CUDA_SUCCESS;
}

API(cudaGetLastError) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}
API(cudaPeekAtLastError) { return last_error; }
API(cuGetErrorString, int, const char** text) {
  *text = "an error of the emulated driver";
  return CUDA_SUCCESS;
}

API(cudaDeviceGetAttribute, int* out, int which) {
  *out = attribute(which);
  return cudaSuccess;
}
API(cuDeviceGetAttribute, int* out, int which) {
  return emulated_cudaDeviceGetAttribute(out, which);
}
API(cudaGetDeviceProperties, cudaDeviceProp* out) {
  memset(out, 0, sizeof *out);
  strcpy(out->name, "Emulated A100");
  out->totalGlobalMem = machine.card;
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}
API(cudaGetDriverEntryPointByVersion, const char* name, void** out, int, long, int* status) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (!*out) *out = (void*)+[] { return CUDA_ERROR_NOT_SUPPORTED; };
  if (status) *status = 0;
  return cudaSuccess;
}

// PyTorch asks NVML about fabrics, and when memory runs out.
NOTHING(nvmlInit)
NOTHING(nvmlInit_v2)
NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
GIVES(nvmlDeviceGetCount_v2, int, machine.devices.size())
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, 13000)
API(nvmlDeviceGetComputeRunningProcesses, void*, int* count) { return *count = 0; }
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
