#include "backends/cuda/handles.h"

#include <sys/mman.h>

#include "core/byte_size.h"
#include "core/errors.h"
#include "device/host_memory.h"

namespace tpload {
namespace {

/// The runtime remembers its last error, and the next launch would report it as its own.
cudaError_t forgotten(cudaError_t code) {
  if (code != cudaSuccess) cudaGetLastError();
  return code;
}

/// For destructors and the clean-up after a failure.
template <class Call>
cudaError_t call_without_throwing(int device, const Call& call) noexcept {
  try {
    const DeviceGuard guard(device);
    return forgotten(call());
  } catch (const std::exception&) {
    return cudaErrorUnknown;
  }
}

std::string_view remedy_for(cudaError_t code) {
  switch (code) {
    case cudaErrorMemoryAllocation:
      return "free memory on this GPU, or use more ranks";
    case cudaErrorInsufficientDriver:
      return "update the NVIDIA driver, or build tpload with an older CUDA toolkit";
    case cudaErrorNoKernelImageForDevice:
      return "tpload needs compute capability 8.0 or later; load with --device cpu";
    case cudaErrorDevicesUnavailable:
      return "another process holds this GPU in exclusive mode; give each rank its own";
    default:
      return "check this GPU with nvidia-smi, or load with --device cpu";
  }
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kSignaturesOf = 12000;
  void* address = nullptr;
  check_cuda(
      cudaGetDriverEntryPointByVersion(name, &address, kSignaturesOf, cudaEnableDefault, nullptr),
      "cudaGetDriverEntryPointByVersion");
  if (address == nullptr) throw failure("the NVIDIA driver lacks ", name, "; update it");
  return reinterpret_cast<Function*>(address);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get_context =
      driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// Registering pages that are already there is faster than cudaMallocHost.
void pin_pages(int device, std::byte* pages, int64_t bytes) {
#ifdef MADV_POPULATE_WRITE
  // Outside the driver's lock, which would hold up allocation. It changes no byte, and may fail.
  madvise(pages, bytes, MADV_POPULATE_WRITE);
#endif
  const DeviceGuard guard(device);
  const cudaError_t code = forgotten(cudaHostRegister(pages, bytes, cudaHostRegisterDefault));
  if (code == cudaSuccess) return;
  throw failure("cannot pin ", format_byte_size(bytes),
                " of host memory: ", cudaGetErrorString(code), "; lower --staging");
}

}  // namespace

void check_cuda(cudaError_t code, std::string_view call) {
  if (forgotten(code) == cudaSuccess) return;
  throw failure(call, " failed: ", cudaGetErrorString(code), "; ", remedy_for(code));
}

DeviceGuard::DeviceGuard(int device) {
  driver().get_context(&previous_);
  check_cuda(cudaSetDevice(device), "cudaSetDevice");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found the driver's functions.
DeviceGuard::~DeviceGuard() { driver().set_context(previous_); }

Event::Event(int device) : device_(device) {
  const DeviceGuard guard(device_);
  check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
}

Event::Event(int device, cudaStream_t stream) : Event(device) {
  const DeviceGuard guard(device_);
  check_cuda(cudaEventRecord(event_, stream), "cudaEventRecord");
}

Event::~Event() {
  call_without_throwing(device_, [&] { return cudaEventDestroy(event_); });
}

bool Event::done() {
  if (done_) return true;
  const DeviceGuard guard(device_);
  const cudaError_t code = forgotten(cudaEventQuery(event_));
  if (code == cudaErrorNotReady) return false;
  check_cuda(code, "work on the GPU");
  done_ = true;
  return true;
}

Stream::Stream(int device) : device_(device) {
  const DeviceGuard guard(device_);
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking),
             "cudaStreamCreateWithFlags");
}

Stream::~Stream() {
  call_without_throwing(device_, [&] { return cudaStreamDestroy(stream_); });
}

void Stream::copy(std::span<const Passage> passages, cudaMemcpyKind kind) const {
  const DeviceGuard guard(device_);
  for (const auto& [to, from, bytes] : passages) {
    if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, kind, stream_), "cudaMemcpyAsync");
  }
}

void Stream::wait_for(const Event& event) const {
  const DeviceGuard guard(device_);
  check_cuda(cudaStreamWaitEvent(stream_, event.get(), 0), "cudaStreamWaitEvent");
}

bool Stream::is_idle() const noexcept {
  return call_without_throwing(device_, [&] { return cudaStreamQuery(stream_); }) !=
         cudaErrorNotReady;
}

Buffer cuda_malloc(int device, int64_t bytes) {
  const DeviceGuard guard(device);
  void* address = nullptr;
  const cudaError_t code = forgotten(cudaMalloc(&address, bytes));
  if (code == cudaErrorMemoryAllocation) return nullptr;
  check_cuda(code, "cudaMalloc");
  return {static_cast<std::byte*>(address), [device](std::byte* data) {
            call_without_throwing(device, [&] { return cudaFree(data); });
          }};
}

PinnedBuffer start_pinning(int device, int64_t bytes) {
  const Buffer pages = map_host_memory(bytes);
  const std::shared_future<void> pinned =
      std::async(std::launch::async, pin_pages, device, pages.get(), bytes);
  const auto unpin = [device, pages, pinned](std::byte* data) {
    call_without_throwing(device, [&] {
      pinned.get();  // Throws if there is nothing to undo.
      return cudaHostUnregister(data);
    });
    pinned.wait();  // The pages outlive the thread, whatever has failed.
  };
  return {{pages.get(), unpin}, pinned};
}

}  // namespace tpload
