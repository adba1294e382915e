#include "device/cuda/gpu_copies.h"

#include <cstdint>
#include <map>

#include "core/errors.h"
#include "device/cuda/handles.h"

namespace tpload {
namespace {

/// Launching a smaller copy takes about as long as uploading its bytes.
constexpr int64_t kLargestBatchedCopy = kMiB;

/// Fewer do not repay the loading of another kernel.
constexpr std::size_t kSmallestBatch = 16;

DType integer_of_width(int64_t bytes) {
  switch (bytes) {
    case 1:
      return DType::uint8;
    case 2:
      return DType::int16;
    case 4:
      return DType::int32;
    default:
      return DType::int64;
  }
}

bool has_aligned_elements(const Memory& memory) {
  auto bits = reinterpret_cast<std::intptr_t>(memory.data());
  for (const int64_t stride : memory.view.strides) bits |= stride;
  return bits % width(memory.view.dtype) == 0;
}

bool is_aligned(const Copy& copy) {
  return has_aligned_elements(copy.from) && has_aligned_elements(copy.to);
}

bool is_dense(const Copy& copy) { return copy.from.view.is_dense() && copy.to.view.is_dense(); }

void queue_alone(int device, cudaStream_t stream, const Copy& copy) {
  const Memory& from = copy.from;
  const Memory& to = copy.to;
  if (from.view.dtype == to.view.dtype && is_dense(copy)) {
    check_cuda(
        cudaMemcpyAsync(to.data(), from.data(), to.view.bytes(), cudaMemcpyDeviceToDevice, stream),
        "cudaMemcpyAsync");
    return;
  }
  // A misaligned access would end every use of the GPU in this process.
  if (!is_aligned(copy)) {
    throw failure("misaligned values on cuda:", device, "; a tensor's address and strides must be ",
                  "multiples of its element's size");
  }
  tensor_ops::copy(device, from, to, stream);
}

}  // namespace

void queue_gpu_copies(int device, cudaStream_t stream, std::vector<Copy> copies) {
  std::map<std::pair<DType, DType>, std::vector<Copy>> batches;
  for (Copy& copy : copies) {
    DType& from = copy.from.view.dtype;
    DType& to = copy.to.view.dtype;
    // Integers keep every bit: torch batches 16-bit floats by way of fp32, which changes a NaN, and
    // has no kernels for some of the rarer dtypes.
    if (from == to) from = to = integer_of_width(width(to));
    const int64_t bytes = copy.to.view.bytes();
    if (bytes == 0) continue;
    if (bytes <= kLargestBatchedCopy && is_dense(copy) && is_aligned(copy)) {
      batches[{from, to}].push_back(copy);
    } else {
      queue_alone(device, stream, copy);
    }
  }
  for (const auto& [dtypes, batch] : batches) {
    if (batch.size() >= kSmallestBatch) {
      tensor_ops::copy_together(device, batch, stream);
      continue;
    }
    for (const Copy& copy : batch) queue_alone(device, stream, copy);
  }
}

void warm_up_gpu_copies(int device, cudaStream_t stream, std::byte* scratch,
                        const std::vector<std::pair<DType, DType>>& dtypes) {
  constexpr int64_t kSide = 16;
  constexpr int64_t kRegionBytes = 2 * kSide * kSide * width(DType::float64);
  static_assert((1 + kSmallestBatch) * kRegionBytes <= kWarmUpScratchBytes);
  check_cuda(cudaMemsetAsync(scratch, 0, kRegionBytes, stream), "cudaMemsetAsync");
  const Box box = Box::whole({kSide, kSide});
  for (const auto& [from, to] : dtypes) {
    const Memory source{scratch, View::dense(box, from)};
    const int64_t element = width(to);
    // Torch picks a kernel by the layout, and for contiguous copies by the alignment too.
    std::vector<View> layouts{{box, 0, {2 * kSide * element, element}, to},
                              {box, 0, {element, kSide * element}, to}};
    for (const int64_t skipped : {0, 1, 2, 4})
      layouts.push_back(View::dense(box, to, skipped * element));
    for (const View& layout : layouts)
      queue_gpu_copies(device, stream, {{source, {scratch + kRegionBytes, layout}}});

    std::vector<Copy> batch(kSmallestBatch, {source, {scratch, View::dense(box, to)}});
    int64_t offset = 0;
    for (Copy& copy : batch) copy.to.view.offset = offset += kRegionBytes;
    queue_gpu_copies(device, stream, std::move(batch));
  }
}

}  // namespace tpload
