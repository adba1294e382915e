#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <span>

#include "device/device.h"

// All that the GPU path asks of LibTorch. The tests link a stand-in in its place.

namespace tpload::tensor_ops {

/// Makes `device` the thread's current one, and returns the one that was.
int enter_device(int device);

/// Undoes `enter_device`. Unlike cudaSetDevice, it makes no context on a GPU that has none, which
/// would cost every rank hundreds of MiB on GPU 0.
void leave_device(int previous) noexcept;

cudaStream_t current_stream(int device);

/// Empty if the GPU's memory has run out. Work queued on `current_stream` may still use the block.
std::optional<Allocation> allocate(int device, const TensorType& type);

/// A tensor with a storage of its own, which lies in `block` and keeps all of that alive.
Allocation part_of(int device, const Allocation& block, int64_t offset, const TensorType& type);

/// Held by the allocator, but by no tensor.
int64_t cached_bytes(int device);

/// Queues a strided copy, with a cast if the dtypes differ. Elements are aligned to their width.
void copy(int device, const Memory& from, const Memory& to, cudaStream_t stream);

/// The same for dense copies that all have one pair of dtypes; dozens share each kernel launch.
void copy_together(int device, std::span<const Copy> copies, cudaStream_t stream);

}  // namespace tpload::tensor_ops
