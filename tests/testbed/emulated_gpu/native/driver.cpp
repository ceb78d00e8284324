// The little of the driver API and of cuBLAS that torch and Triton read an answer from.
#include <cuda.h>
#include <dlfcn.h>

#include "device.h"

using namespace emulated;

static int do_nothing() { return 0; }

namespace emulated {

int count_launch(const char* function) {
  if (!dry()) fail("%s was asked to run a real kernel", function);
  emulatedCounters.launches++;
  return 0;
}

}  // namespace emulated

// For what callers only compare with null.
template <class Handle>
static CUresult give(Handle* handle) {
  static char something;
  *handle = reinterpret_cast<Handle>(&something);
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuInit(unsigned) { return start() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context); }
CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }
CUresult cuModuleLoad(CUmodule* module, const char*) { return give(module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give(function); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// The driver and the runtime number their attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(name), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = started();
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, nullptr);
  switch (name) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = attributes.maxThreadsPerBlock; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = attributes.numRegs; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

// Triton asks for a pointer's address on the device.
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(answer) = pointer;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(do_nothing);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(
    void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

}  // extern "C"
