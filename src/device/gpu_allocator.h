#pragma once

#include <optional>

#include "device/device.h"

namespace tpload {

/// Where GPU memory comes from. The libraries pass torch's allocator, so that what they return are
/// ordinary tensors.
class GpuAllocator {
 public:
  struct Cache {
    int64_t idle_bytes = 0;  ///< Held by the allocator, but by no tensor.

    /// Whether it cuts tensors from a freed block of any size.
    bool splits_blocks = false;
  };

  virtual ~GpuAllocator() = default;

  /// Empty if the memory runs out. Work queued on `current_stream` may still use the blocks.
  virtual std::optional<std::vector<Allocation>> allocate(int gpu,
                                                          std::span<const TensorType> tensors) = 0;

  virtual Cache cache(int gpu) = 0;

  /// A `cudaStream_t`.
  virtual void* current_stream(int gpu) = 0;

  /// Leaves one block in the cache, which saves a cudaMalloc for each large one of these tensors.
  /// If it cannot be had, they may still fit one by one.
  void expect(int gpu, std::span<const TensorType> tensors) {
    // Torch takes smaller ones from a pool of their own, and rounds each up.
    constexpr int64_t kSmall = kMiB;
    constexpr int64_t kUnit = 512;
    const Cache held = cache(gpu);
    int64_t lacking = -held.idle_bytes;
    for (const auto& [dtype, shape] : tensors) {
      if (const int64_t bytes = checked_bytes(shape, dtype); bytes > kSmall)
        lacking += round_up(bytes, kUnit);
    }
    const TensorType block{DType::uint8, {lacking}};
    if (held.splits_blocks && lacking > kSmall) allocate(gpu, {&block, 1});
  }
};

}  // namespace tpload
