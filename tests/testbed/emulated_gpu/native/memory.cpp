// Device memory and pinned memory. Both are host memory, told apart by a table of ranges.
#include <cuda.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

using namespace emulated;

namespace {

const size_t kMiB = 1 << 20;
const size_t kTotal = 81079 * kMiB;
// What the CUDA context and NCCL's buffers take of a real GPU, at most.
const size_t kHeldBack = 3072 * kMiB;
// A dry run still makes copies this small, since the host may read scalars and shapes.
const size_t kSmallCopy = 64 << 10;
const int kPinned = -1;

struct Range {
  size_t size;
  int device;  // Or kPinned.
};

std::mutex mutex;
// Never destroyed, because torch frees memory while the process exits.
auto& ranges = *new std::map<const char*, Range>;

// The bytes of each device that are taken.
auto& taken = *new std::map<int, size_t>;

void remember(void* start, Range range) {
  std::lock_guard lock(mutex);
  ranges[static_cast<char*>(start)] = range;
}

Range forget(void* start) {
  std::lock_guard lock(mutex);
  auto entry = ranges.extract(static_cast<char*>(start));
  return entry ? entry.mapped() : Range{0, kPinned};
}

size_t free_on(int device) {
  std::lock_guard lock(mutex);
  return kTotal - kHeldBack - taken[device];
}

bool take(Range range) {
  if (range.size > free_on(range.device)) return false;
  std::lock_guard lock(mutex);
  taken[range.device] += range.size;
  return true;
}

void give_back(Range range) {
  std::lock_guard lock(mutex);
  if (range.device != kPinned) taken[range.device] -= range.size;
}

// Pages are only taken once they are touched. A fork gets none of them, as with a real GPU.
cudaError_t allocate(void** start, Range range) {
  if (!emulated::start()) return cudaErrorInitializationError;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *start = mmap(nullptr, range.size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
  madvise(*start, range.size, MADV_DONTFORK);
  remember(*start, range);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_on(current_device);
  *total = kTotal;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t size) {
  Range range{size, current_device};
  return take(range) ? allocate(start, range) : cudaErrorMemoryAllocation;
}

// Expandable segments reserve addresses first, and then map memory to them piece by piece.
// With EMULATED_GPU_VIRTUAL they are refused, as by a vGPU without unified memory.
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  if (setting("EMULATED_GPU_VIRTUAL", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  return CUresult(allocate(reinterpret_cast<void**>(start), {size, current_device}));
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  forget(reinterpret_cast<void*>(start));
  return CUresult(munmap(reinterpret_cast<void*>(start), size));
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
    unsigned long long) {
  Range range{size, properties->location.id};
  if (!take(range)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Range(range));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  give_back(*reinterpret_cast<Range*>(handle));
  delete reinterpret_cast<Range*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return CUresult(madvise(reinterpret_cast<void*>(start), size, MADV_DONTNEED));
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  return allocate(start, {size, kPinned});
}

cudaError_t cudaFree(void* start) {
  wait_for_all_streams();
  Range range = forget(start);
  give_back(range);
  if (start) munmap(start, range.size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

// EMULATED_GPU_PIN_LIMIT is the most bytes that a process may pin in this way.
cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  if (!emulated::start()) return cudaErrorInitializationError;
  long wanted = emulatedCounters.bytes_pinned + size;
  if (wanted > setting("EMULATED_GPU_PIN_LIMIT", wanted)) return cudaErrorMemoryAllocation;
  remember(start, {size, kPinned});
  emulatedCounters.bytes_pinned += size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  emulatedCounters.bytes_pinned -= forget(start).size;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = cudaMemoryTypeUnregistered;
  std::lock_guard lock(mutex);
  auto after = ranges.upper_bound(static_cast<const char*>(pointer));
  if (after == ranges.begin()) return cudaSuccess;
  auto& [start, range] = *std::prev(after);
  if (pointer < start + range.size) {
    attributes->type = range.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = range.device == kPinned ? 0 : range.device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(
    void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  wait_for(stream);
  emulatedCounters.launches++;
  if (!dry() || size <= kSmallCopy) memmove(target, source, size);
  // A flag that no kernel has computed reads as false, and not as what its memory held before.
  if (dry() && size == 1) memset(target, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  wait_for(stream);
  emulatedCounters.launches++;
  if (!dry() || size <= kSmallCopy) memset(target, value, size);
  return cudaSuccess;
}

}  // extern "C"
