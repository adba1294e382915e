#include "backends/cuda/gpu_memory.h"

#include "backends/cuda/handles.h"
#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// As torch aligns them.
int64_t block_bytes(const TensorType& tensor) {
  return round_up(checked_bytes(tensor.shape, tensor.dtype), 512);
}

int64_t total_bytes(std::span<const TensorType> tensors) {
  int64_t total = 0;
  for (const TensorType& tensor : tensors) total = checked_add(total, block_bytes(tensor));
  return total;
}

class PlainAllocator final : public GpuAllocator {
 public:
  std::optional<std::vector<Allocation>> allocate(int gpu,
                                                  std::span<const TensorType> tensors) override {
    const int64_t total = total_bytes(tensors);
    const Buffer arena = total == 0 ? Buffer() : cuda_malloc(gpu, total);
    if (!arena && total > 0) return std::nullopt;
    std::vector<Allocation> allocations;
    allocations.reserve(tensors.size());
    std::byte* next = arena.get();
    for (const TensorType& tensor : tensors) {
      allocations.push_back({next, arena});
      next += block_bytes(tensor);
    }
    return allocations;
  }

  Cache cache(int /*gpu*/) override { return {}; }
  void* current_stream(int /*gpu*/) override { return nullptr; }
};

}  // namespace

GpuAllocator& plain_allocator() {
  static PlainAllocator allocator;
  return allocator;
}

int64_t free_gpu_bytes(int device, GpuAllocator& allocator) {
  const int64_t idle = allocator.cache(device).idle_bytes;
  const DeviceGuard guard(device);
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(free) + idle;
}

std::vector<Allocation> allocate_or_explain(int device, GpuAllocator& allocator,
                                            std::span<const TensorType> tensors,
                                            std::string_view need, std::string_view remedy) {
  if (auto allocations = allocator.allocate(device, tensors)) return std::move(*allocations);
  throw failure("out of memory on cuda:", device, ": ", need, " ",
                format_byte_size(total_bytes(tensors)), " and ",
                format_byte_size(free_gpu_bytes(device, allocator)), " is free; ", remedy);
}

}  // namespace tpload
