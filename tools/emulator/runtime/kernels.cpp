// Launching kernels: PyTorch's, Triton's and cuBLAS's.
#include <library_types.h>

#include <algorithm>
#include <cstring>

#include "machine.h"

namespace {
constexpr double kFp32Slowdown = 13;  // of a matmul, without tensor cores

struct Layout {
  double itemsize, rows, columns;
};

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

thread_local void* blas_stream;
thread_local Configuration pushed;

double itemsize_of(int type) { return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 4; }

int matmul(double m, double n, double k, double batch, double itemsize) {
  double rate = machine.flop_rate / (itemsize == 2 ? 1 : kFp32Slowdown);
  double bytes = itemsize * (m * k + n * k + m * n);
  double each = std::max(2 * m * n * k / rate, bytes / machine.memory_rate);
  return launch(blas_stream, std::max(batch * each, kLeastKernel));
}
}  // namespace

API(cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) {
  return launch(stream);
}
API(__cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) {
  return launch(stream);
}
API(cudaLaunchKernelExC, cudaLaunchConfig_t* config) { return launch(config->stream); }
API(cuLaunchKernelEx, CUlaunchConfig* config) { return launch(config->hStream); }
API(cuLaunchKernel, void*, int, int, int, int, int, int, int, void* stream) {
  return launch(stream);
}
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return cudaSuccess;
}
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block;
  *shared = pushed.shared, *stream = pushed.stream;
  return cudaSuccess;
}
API(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  memset(out, 0, sizeof *out);
  out->maxThreadsPerBlock = 1024, out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 80;
  return cudaSuccess;
}
API(cuFuncGetAttribute, int* out, int which) {
  *out = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *out = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *out = 32;
  return CUDA_SUCCESS;
}
GIVES(__cudaGetKernel, void*, &machine)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
UNSUPPORTED(cuGetExportTable)
HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleLoad)
HANDLE(cuModuleGetFunction)
NOTHING(cudaFuncSetAttribute)
NOTHING(cuFuncSetAttribute)
NOTHING(cuFuncSetCacheConfig)
NOTHING(cuModuleUnload)
NOTHING(cuOccupancyMaxActiveClusters)

HANDLE(cublasCreate_v2)
API(cublasSetStream_v2, void*, void* stream) {
  blas_stream = stream;
  return 0;
}
API(cublasGetMathMode, void*, int* mode) { return *mode = 0; }
API(cublasGetPointerMode_v2, void*, int* mode) { return *mode = 0; }
API(cublasGemmEx, void*, int, int, int m, int n, int k, void*, void*, int type) {
  return matmul(m, n, k, 1, itemsize_of(type));
}
API(cublasSgemm_v2, void*, int, int, int m, int n, int k) { return matmul(m, n, k, 1, 4); }
API(cublasGemmStridedBatchedEx, void*, int, int, int m, int n, int k, void*, void*, int type,
    int, long, void*, int, int, long, void*, void*, int, int, long, int batch) {
  return matmul(m, n, k, batch, itemsize_of(type));
}
API(cublasSgemmStridedBatched, void*, int, int, int m, int n, int k, void*, void*, int, long,
    void*, int, long, void*, void*, int, long, int batch) {
  return matmul(m, n, k, batch, 4);
}
#define SOME_BLAS(name) API(name) { return launch(blas_stream); }
SOME_BLAS(cublasDgemm_v2)
SOME_BLAS(cublasDgemmStridedBatched)
SOME_BLAS(cublasSgemmEx)
SOME_BLAS(cublasSgemv_v2)
SOME_BLAS(cublasDgemv_v2)
SOME_BLAS(cublasSdot_v2)
SOME_BLAS(cublasDdot_v2)
SOME_BLAS(cublasDotEx)
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetSmCountTarget)

HANDLE(cublasLtMatmulDescCreate)
HANDLE(cublasLtMatmulPreferenceCreate)
API(cublasLtMatrixLayoutCreate, Layout** out, int type, size_t rows, size_t columns) {
  *out = new Layout{itemsize_of(type), double(rows), double(columns)};
  return 0;
}
API(cublasLtMatrixLayoutDestroy, Layout* layout) {
  delete layout;
  return 0;
}
API(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int,
    void*, int* found) {
  *found = 1;
  return 0;
}
API(cublasLtMatmul, void*, void*, void*, void*, Layout* a, void*, void*, void*, void*,
    Layout* c) {
  return matmul(c->rows, c->columns, a->rows * a->columns / c->rows, 1, a->itemsize);
}
API(cublasLtMatmulDescDestroy, void* handle) {
  free(handle);
  return 0;
}
API(cublasLtMatmulPreferenceDestroy, void* handle) {
  free(handle);
  return 0;
}
NOTHING(cublasLtMatmulDescSetAttribute)
NOTHING(cublasLtMatmulPreferenceSetAttribute)
NOTHING(cublasLtMatrixLayoutSetAttribute)
