#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "hardware.h"
#include "memory.h"
#include "misuse.h"
#include "streams.h"

using namespace tpload::stand_in;

struct CUevent_st {
  int device = 0;
  CUstream_st* stream = nullptr;
  std::int64_t position = 0;
  int polls = 0;
};

namespace {

bool exists(int device) { return device >= 0 && device < std::ssize(visible_cards()); }

CUevent_st& recorded(cudaEvent_t event) {
  if (event->stream == nullptr) misuse("an event was awaited that was never recorded");
  return *event;
}

cudaError_t poll(CUstream_st& stream, std::int64_t position, int& polls) {
  if (polls < kPollsBeforeProgress) {
    ++polls;
    return cudaErrorNotReady;
  }
  return stream.run_to(position) ? cudaSuccess : cudaErrorNotReady;
}

void queue_upload(CUstream_st& stream, const Region& to, const Region& from) {
  stream.push([to, from, snapshot = std::vector(from.bytes().begin(), from.bytes().end())] {
    if (std::memcmp(snapshot.data(), from.bytes().data(), from.size) != 0) {
      misuse("a pinned buffer was changed before its upload had run");
    }
    std::memcpy(to.bytes().data(), snapshot.data(), to.size);
    return true;
  });
}

void queue_plain_copy(CUstream_st& stream, const Region& to, const Region& from) {
  if (to.block == from.block && std::abs(to.offset - from.offset) < to.size) {
    misuse("the source and the target of a copy overlap");
  }
  stream.push([to, from] {
    std::memcpy(to.bytes().data(), from.bytes().data(), to.size);
    return true;
  });
}

// A context is the address of one of these, by device.
std::array<std::byte, 1024> contexts;

CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&contexts.at(current_device()));
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  current_device() = static_cast<int>(reinterpret_cast<std::byte*>(context) - contexts.data());
  return CUDA_SUCCESS;
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  const std::string_view name = symbol;
  *function = name == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(get_context)
              : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_context)
                                          : nullptr;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected"
                                    : "invalid device ordinal";
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_cards().size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  const int card = visible_cards()[device];
  *prop = {};
  std::snprintf(prop->name, sizeof prop->name, "stand-in (not a GPU)");
  std::memcpy(prop->uuid.bytes, &card, sizeof card);
  prop->pciDomainID = 0xfffe;  // So that the bus id names no real device.
  prop->pciBusID = card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  current_device() = device;
  if (device == 0) ++tally().selections_of_gpu_0;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const auto lock = lock_gpus();
  *free = free_device_bytes();
  *total = gpu_capacity();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  const auto lock = lock_gpus();
  ++tally().allocations;
  *address = allocate_on_device(static_cast<std::int64_t>(size));
  return *address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const auto lock = lock_gpus();
  free_on_device(static_cast<std::byte*>(address));
  return cudaSuccess;
}

// For torch_cuda.py, whose tensors lie in host memory.

extern "C" void tpload_stand_in_lend(int device, void* address, std::int64_t bytes) {
  const auto lock = lock_gpus();
  lend(device, static_cast<std::byte*>(address), bytes);
}

extern "C" void tpload_stand_in_reclaim(void* address) {
  const auto lock = lock_gpus();
  reclaim(static_cast<std::byte*>(address));
}

cudaError_t cudaHostRegister(void* ptr, std::size_t size, unsigned /*flags*/) {
  const auto lock = lock_gpus();
  pin(ptr, static_cast<std::int64_t>(size));
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* ptr) {
  const auto lock = lock_gpus();
  unpin(ptr);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const auto lock = lock_gpus();
  if (flags != cudaStreamNonBlocking) misuse("a stream was made that waits for the default one");
  *stream = new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_gpus();
  usable_stream(stream).destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lock_gpus();
  CUstream_st& queue = usable_stream(stream);
  return queue.work.empty() ? cudaSuccess : poll(queue, queue.queued, queue.polls);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_gpus();
  usable_stream(stream).push(
      [mark = recorded(event)] { return mark.stream->run_to(mark.position); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_gpus();
  CUstream_st& queue = usable_stream(stream);
  if (event->device != queue.device) misuse("an event was recorded on another device's stream");
  if (queue.awaits_nccl_launch) misuse("an event was recorded before NCCL had launched its group");
  *event = {queue.device, &queue, queue.queued};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_gpus();
  return poll(*recorded(event).stream, event->position, event->polls);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto lock = lock_gpus();
  CUstream_st& queue = usable_stream(stream);
  const auto bytes = static_cast<std::int64_t>(count);
  if (kind == cudaMemcpyHostToDevice) {
    queue_upload(queue, device_region(dst, bytes), pinned_region(src, bytes));
  } else if (kind == cudaMemcpyDeviceToHost) {
    const Region to = pinned_region(dst, bytes);
    std::ranges::fill(to.bytes(), kPoison);
    queue_plain_copy(queue, to, device_region(src, bytes));
  } else {
    queue_plain_copy(queue, device_region(dst, bytes), device_region(src, bytes));
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t count, cudaStream_t stream) {
  const auto lock = lock_gpus();
  usable_stream(stream).push(
      [to = device_region(address, static_cast<std::int64_t>(count)), value] {
        std::memset(to.bytes().data(), value, to.size);
        return true;
      });
  return cudaSuccess;
}
