#include "device/cuda/cuda_device.h"

#include <cstdint>

#include "core/byte_size.h"
#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

// Torch's allocator rounds every block up, and serves small tensors from a pool of their own.
constexpr int64_t kTorchBlockUnit = 512;
constexpr int64_t kTorchSmallTensor = kMiB;

constexpr int64_t kWarmUpSide = 64;
constexpr int64_t kWarmUpBytes = 2 * kWarmUpSide * kWarmUpSide * width(DType::float64);
constexpr double kCallerWorkSeconds = 300;

TensorType raw_bytes(int64_t bytes) { return {DType::uint8, {bytes}}; }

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

/// A misaligned access would end every use of the GPU in this process.
void require_aligned(const Memory& memory) {
  auto bits = reinterpret_cast<std::intptr_t>(memory.data());
  for (const int64_t stride : memory.view.strides) bits |= stride;
  if (bits % width(memory.view.dtype) != 0) {
    throw failure("misaligned ", memory.view.dtype, " values on the GPU; this is a bug in tpload");
  }
}

/// Torch picks a kernel by the layout, and for contiguous copies by the alignment too.
std::vector<View> warm_up_targets(const Box& box, DType dtype) {
  const int64_t element = width(dtype);
  std::vector<View> views;
  for (const int64_t skipped : {0, 1, 2, 4}) {
    views.push_back(View::dense(box, dtype, skipped * element));
  }
  views.push_back({box, 0, {2 * kWarmUpSide * element, element}, dtype});
  views.push_back({box, 0, {element, kWarmUpSide * element}, dtype});
  return views;
}

}  // namespace

int64_t free_gpu_bytes(int index) {
  const DeviceGuard guard(index);
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(free) + tensor_ops::cached_bytes(index);
}

CudaDevice::CudaDevice(int index, cudaStream_t caller_stream)
    : index_(index), caller_stream_(caller_stream), transfers_(index), placing_(index) {}

std::string CudaDevice::name() const { return cat("cuda:", index_); }

// A block fresh from torch's allocator may still be in use by work on the caller's stream.
void CudaDevice::follow_caller() {
  const auto follow = [&](cudaStream_t stream) {
    const Event event(index_, stream);
    transfers_.wait_for(event);
    placing_.wait_for(event);
  };
  follow(tensor_ops::current_stream(index_));
  if (caller_stream_ != nullptr) follow(caller_stream_);
}

std::vector<Allocation> CudaDevice::allocate(const std::vector<TensorType>& tensors) {
  const DeviceGuard guard(index_);
  int64_t total = 0;
  int64_t in_large_tensors = 0;
  for (const TensorType& tensor : tensors) {
    const int64_t bytes = tensor.shape.product() * width(tensor.dtype);
    total += bytes;
    if (bytes > kTorchSmallTensor) in_large_tensors += round_up(bytes, kTorchBlockUnit);
  }
  // One block, dropped at once, stays in torch's cache and saves a cudaMalloc for each tensor. If
  // it cannot be had, the tensors may still fit into what is cached.
  if (in_large_tensors > 0) tensor_ops::allocate(index_, raw_bytes(in_large_tensors));

  std::vector<Allocation> allocations;
  allocations.reserve(tensors.size());
  for (const TensorType& tensor : tensors) {
    std::optional<Allocation> allocation = tensor_ops::allocate(index_, tensor);
    if (!allocation) {
      allocations.clear();
      throw failure("out of memory on ", name(), ": this rank's tensors need ",
                    format_byte_size(total), " and ", format_byte_size(free_gpu_bytes(index_)),
                    " is free; use more ranks or a narrower --dtype, or free this GPU");
    }
    allocations.push_back(std::move(*allocation));
  }
  follow_caller();
  return allocations;
}

// From torch rather than cudaMalloc: it can use cached memory, and freeing it never blocks.
Buffer CudaDevice::device_buffer(int64_t bytes) {
  const DeviceGuard guard(index_);
  std::optional<Allocation> allocation = tensor_ops::allocate(index_, raw_bytes(bytes));
  if (!allocation) {
    throw failure("out of memory on ", name(), ": staging needs ", format_byte_size(bytes), " and ",
                  format_byte_size(free_gpu_bytes(index_)),
                  " is free; lower --staging, or use more ranks");
  }
  follow_caller();
  return {std::make_shared<std::any>(std::move(allocation->owner)), allocation->data};
}

void CudaDevice::prepare(const std::vector<std::pair<DType, DType>>& copies) {
  const DeviceGuard guard(index_);
  if (!warm_up_scratch_) warm_up_scratch_ = device_buffer(2 * kWarmUpBytes);
  follow_caller();
  std::byte* const source = warm_up_scratch_.get();
  check_cuda(cudaMemsetAsync(source, 0, kWarmUpBytes, placing_.get()), "cudaMemsetAsync");
  const Box box = Box::whole({kWarmUpSide, kWarmUpSide});
  for (const auto& [from, to] : copies) {
    for (const View& target : warm_up_targets(box, to)) {
      queue_copy({source, View::dense(box, from)}, {source + kWarmUpBytes, target});
    }
  }
  // NCCL has a stream of its own, which follows the caller's only through this wait.
  Event warmed(index_, placing_.get());
  if (!poll_until(kCallerWorkSeconds, [&] { return warmed.done(); })) {
    throw failure("earlier work on ", name(), " has not ended after ", kCallerWorkSeconds,
                  " s; let it finish before loading");
  }
}

PendingPtr CudaDevice::transfer(std::byte* to, const std::byte* from, int64_t bytes,
                                cudaMemcpyKind kind) {
  if (bytes == 0) return nullptr;
  const DeviceGuard guard(index_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, kind, transfers_.get()), "cudaMemcpyAsync");
  return transfers_.mark();
}

PendingPtr CudaDevice::upload(std::byte* device, const std::byte* host, int64_t bytes) {
  return transfer(device, host, bytes, cudaMemcpyHostToDevice);
}

PendingPtr CudaDevice::download(std::byte* host, const std::byte* device, int64_t bytes) {
  return transfer(host, device, bytes, cudaMemcpyDeviceToHost);
}

void CudaDevice::queue_copy(Memory from, Memory to) {
  if (to.view.bytes() == 0) return;
  const bool casts = from.view.dtype != to.view.dtype;
  if (!casts && from.view.is_dense() && to.view.is_dense()) {
    check_cuda(cudaMemcpyAsync(to.data(), from.data(), to.view.bytes(), cudaMemcpyDeviceToDevice,
                               placing_.get()),
               "cudaMemcpyAsync");
    return;
  }
  require_aligned(from);
  require_aligned(to);
  // Integers keep every bit, and torch has no strided copy for some of the rarer dtypes.
  if (!casts) from.view.dtype = to.view.dtype = integer_of_width(width(to.view.dtype));
  tensor_ops::copy(index_, from, to, placing_.get());
}

PendingPtr CudaDevice::place(std::vector<Copy> copies) {
  if (copies.empty()) return nullptr;
  const DeviceGuard guard(index_);
  for (const Copy& copy : copies) queue_copy(copy.from, copy.to);
  return placing_.mark();
}

PendingPtr CudaDevice::zero(std::vector<Memory> regions) {
  if (regions.empty()) return nullptr;
  const DeviceGuard guard(index_);
  for (const Memory& region : regions) {
    if (region.view.bytes() == 0) continue;
    check_cuda(cudaMemsetAsync(region.data(), 0, region.view.bytes(), placing_.get()),
               "cudaMemsetAsync");
  }
  return placing_.mark();
}

bool CudaDevice::settle() noexcept {
  return poll_until(kGiveUpSeconds, [&] { return transfers_.is_idle() && placing_.is_idle(); });
}

}  // namespace tpload
