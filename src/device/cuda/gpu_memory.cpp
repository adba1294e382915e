#include "device/cuda/gpu_memory.h"

#include <algorithm>

#include "core/byte_size.h"
#include "core/errors.h"
#include "device/cuda/handles.h"

namespace tpload {
namespace {

// Torch rounds every block up, and cuts small ones from segments that each cost a cudaMalloc.
constexpr int64_t kTorchBlockUnit = 512;
constexpr int64_t kTorchSmallBlock = kMiB;
constexpr int64_t kTorchSmallSegment = 2 * kMiB;

/// Up to here, every small tensor gets a block of its own, which torch can resize and share.
constexpr int64_t kMostInSmallSegments = 16 * kTorchSmallSegment;

TensorType raw_bytes(int64_t bytes) { return {DType::uint8, {bytes}}; }

int64_t block_bytes(const TensorType& tensor) {
  return round_up(tensor.shape.product() * width(tensor.dtype), kTorchBlockUnit);
}

/// What one call of torch's allocator provides: a tensor, or a slab of small ones.
struct TorchBlock {
  int64_t bytes = 0;
  std::vector<std::size_t> tensors;
};

std::vector<TorchBlock> pack_into_blocks(const std::vector<TensorType>& tensors) {
  int64_t in_small_tensors = 0;
  for (const TensorType& tensor : tensors) {
    if (const int64_t bytes = block_bytes(tensor); bytes <= kTorchSmallBlock)
      in_small_tensors += bytes;
  }
  std::vector<TorchBlock> blocks;
  TorchBlock slab;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const int64_t bytes = block_bytes(tensors[i]);
    if (in_small_tensors <= kMostInSmallSegments || bytes == 0 || bytes > kTorchSmallBlock) {
      blocks.push_back({bytes, {i}});
      continue;
    }
    slab.bytes += bytes;
    slab.tensors.push_back(i);
    if (slab.bytes >= kTorchSmallSegment) blocks.push_back(std::exchange(slab, {}));
  }
  if (slab.bytes > 0) blocks.push_back(std::move(slab));
  return blocks;
}

/// One block, dropped at once, stays in torch's cache and saves a cudaMalloc for each large one. If
/// it cannot be had, they may still fit one by one.
void fill_torch_cache(int device, const std::vector<TorchBlock>& blocks) {
  int64_t lacking = -tensor_ops::cached_bytes(device);
  for (const TorchBlock& block : blocks)
    lacking += block.bytes > kTorchSmallBlock ? block.bytes : 0;
  if (lacking > kTorchSmallBlock) tensor_ops::allocate(device, raw_bytes(lacking));
}

/// Empty if the memory runs out.
std::optional<std::vector<Allocation>> allocate_blocks(int device,
                                                       const std::vector<TensorType>& tensors,
                                                       const std::vector<TorchBlock>& blocks) {
  std::vector<Allocation> allocations(tensors.size());
  for (const auto& [bytes, members] : blocks) {
    const bool is_slab = members.size() > 1;
    std::optional<Allocation> block =
        tensor_ops::allocate(device, is_slab ? raw_bytes(bytes) : tensors[members.front()]);
    if (!block) return std::nullopt;
    int64_t offset = 0;
    for (const std::size_t i : members) {
      allocations[i] = is_slab ? tensor_ops::part_of(device, *block, offset, tensors[i]) : *block;
      offset += block_bytes(tensors[i]);
    }
  }
  return allocations;
}

Error out_of_gpu_memory(int device, std::string_view need, int64_t bytes, std::string_view remedy) {
  return failure("out of memory on cuda:", device, ": ", need, " ", format_byte_size(bytes),
                 " and ", format_byte_size(free_gpu_bytes(device)), " is free; ", remedy);
}

}  // namespace

int64_t free_gpu_bytes(int device) {
  const DeviceGuard guard(device);
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(free) + tensor_ops::cached_bytes(device);
}

std::vector<Allocation> allocate_gpu_tensors(int device, const std::vector<TensorType>& tensors) {
  const DeviceGuard guard(device);
  const std::vector<TorchBlock> blocks = pack_into_blocks(tensors);
  fill_torch_cache(device, blocks);
  if (auto allocations = allocate_blocks(device, tensors, blocks)) return std::move(*allocations);
  int64_t total = 0;
  for (const TorchBlock& block : blocks) total += block.bytes;
  throw out_of_gpu_memory(device, "this rank's tensors need", total,
                          "use more ranks, a narrower --dtype or a lower --staging");
}

Buffer allocate_gpu_staging(int device, int64_t bytes) {
  const DeviceGuard guard(device);
  std::optional<Allocation> block = tensor_ops::allocate(device, raw_bytes(bytes));
  if (!block)
    throw out_of_gpu_memory(device, "staging needs", bytes, "lower --staging, or use more ranks");
  return {std::make_shared<std::any>(std::move(block->owner)), block->data};
}

}  // namespace tpload
