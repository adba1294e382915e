#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include "core/errors.h"
#include "device/cuda/tensor_ops.h"
#include "device/scalar_type.h"

namespace tpload::tensor_ops {
namespace {

c10::DeviceIndex torch_index(int device) { return static_cast<c10::DeviceIndex>(device); }

at::TensorOptions options_for(int device, DType dtype) {
  return at::TensorOptions(scalar_type(dtype)).device(at::kCUDA, torch_index(device));
}

at::IntArrayRef as_array(const Dims& dims) { return {dims.begin(), dims.end()}; }

/// `maker` has the address and the shape.
at::Tensor make_on(int device, DType dtype, at::TensorMaker& maker) {
  const at::TensorOptions options = options_for(device, dtype);
  // Naming the device saves a query of the driver for each pointer.
  return maker.options(options).target_device(options.device()).make_tensor();
}

at::Tensor borrowed_tensor(int device, const Memory& memory) {
  Dims strides;
  for (const int64_t bytes : memory.view.strides)
    strides.push_back(bytes / width(memory.view.dtype));
  return make_on(
      device, memory.view.dtype,
      at::for_blob(memory.data(), as_array(memory.view.box.shape)).strides(as_array(strides)));
}

/// Torch's own messages end in a long backtrace.
template <class Work>
auto call_torch(int device, const Work& work) {
  try {
    return work();
  } catch (const c10::Error& error) {
    throw failure("cuda:", device, ": ", error.what_without_backtrace());
  }
}

/// Torch queues its kernels on the thread's current stream.
template <class Work>
void call_torch_on(int device, cudaStream_t stream, const Work& work) {
  call_torch(device, [&] {
    const c10::cuda::CUDAStreamGuard guard(
        c10::cuda::getStreamFromExternal(stream, torch_index(device)));
    work();
  });
}

}  // namespace

int enter_device(int device) {
  return call_torch(device, [&] { return c10::cuda::ExchangeDevice(torch_index(device)); });
}

void leave_device(int previous) noexcept {
  try {
    if (c10::cuda::MaybeSetDevice(torch_index(previous)) == cudaSuccess) return;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Only a broken driver fails here, and the next call to it will say so.
  }
  cudaGetLastError();
}

cudaStream_t current_stream(int device) {
  return call_torch(device,
                    [&] { return c10::cuda::getCurrentCUDAStream(torch_index(device)).stream(); });
}

std::optional<Allocation> allocate(int device, const TensorType& type) {
  return call_torch(device, [&]() -> std::optional<Allocation> {
    try {
      at::Tensor tensor = at::empty(as_array(type.shape), options_for(device, type.dtype));
      auto* data = static_cast<std::byte*>(tensor.data_ptr());
      return Allocation{data, std::move(tensor)};
    } catch (const c10::OutOfMemoryError&) {
      return std::nullopt;
    }
  });
}

Allocation part_of(int device, const Allocation& block, int64_t offset, const TensorType& type) {
  return call_torch(device, [&] {
    std::byte* const data = block.data + offset;
    const auto keeper = [owner = block.owner](void* /*data*/) {};
    return Allocation{data, make_on(device, type.dtype,
                                    at::for_blob(data, as_array(type.shape)).deleter(keeper))};
  });
}

int64_t cached_bytes(int device) {
  return call_torch(device, [&]() -> int64_t {
    auto* allocator = c10::cuda::CUDACachingAllocator::get();
    if (!allocator->initialized()) return 0;
    const auto stats = allocator->getDeviceStats(torch_index(device));
    constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return stats.reserved_bytes[kAll].current - stats.active_bytes[kAll].current;
  });
}

void copy(int device, const Memory& from, const Memory& to, cudaStream_t stream) {
  call_torch_on(device, stream, [&] {
    borrowed_tensor(device, to).copy_(borrowed_tensor(device, from), /*non_blocking=*/true);
  });
}

void copy_together(int device, std::span<const Copy> copies, cudaStream_t stream) {
  call_torch_on(device, stream, [&] {
    std::vector<at::Tensor> sources;
    std::vector<at::Tensor> targets;
    sources.reserve(copies.size());
    targets.reserve(copies.size());
    for (const Copy& each : copies) {
      sources.push_back(borrowed_tensor(device, each.from));
      targets.push_back(borrowed_tensor(device, each.to));
    }
    at::_foreach_copy_(targets, sources, /*non_blocking=*/true);
  });
}

}  // namespace tpload::tensor_ops
