#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "device/copy.h"
#include "device/cuda/tensor_ops.h"
#include "memory.h"
#include "misuse.h"
#include "streams.h"

namespace tpload::tensor_ops {
namespace {

using namespace stand_in;

void require_current(int device) {
  if (device != current_device()) {
    misuse("cuda:", device, " was used while the current device is ", current_device());
  }
}

int64_t alignment_in_elements(const Memory& memory) {
  auto bits = reinterpret_cast<std::intptr_t>(memory.data());
  const int64_t alignment = (bits & -bits) / width(memory.view.dtype);
  for (const int64_t stride : memory.view.strides) bits |= stride;
  if (bits % width(memory.view.dtype) != 0) misuse("a kernel was given misaligned elements");
  return alignment;
}

/// As torch picks them.
std::string kernel_for(const Memory& from, const Memory& to) {
  const int64_t lanes =
      std::min({alignment_in_elements(from), alignment_in_elements(to), int64_t{8}});
  return from.view.is_dense() && to.view.is_dense() ? cat(lanes, "-wide") : "strided";
}

void load_kernel(const std::string& kind, DType from, DType to) {
  static std::set<std::tuple<int, std::string, DType, DType>> loaded;
  if (loaded.emplace(current_device(), kind, from, to).second)
    require_no_nccl_group(current_device(), "the ", kind, " kernel from ", from, " to ", to,
                          " first ran");
}

Memory on_host(const Region& region, View view) {
  view.offset = 0;
  return {region.bytes().data(), view};
}

std::function<bool()> copy_step(const Memory& from, const Memory& to) {
  if (from.view.box.shape != to.view.box.shape) misuse("a copy between unequal shapes");
  return [source = device_region(from.data(), from.view.span()),
          target = device_region(to.data(), to.view.span()), from, to] {
    copy_elements(on_host(source, from.view), on_host(target, to.view));
    return true;
  };
}

}  // namespace

int enter_device(int device) { return std::exchange(current_device(), device); }

void leave_device(int previous) noexcept { current_device() = previous; }

cudaStream_t current_stream(int /*device*/) { return nullptr; }

std::optional<Allocation> allocate(int device, const TensorType& type) {
  const auto lock = lock_gpus();
  require_current(device);
  const int64_t bytes = type.shape.product() * width(type.dtype);
  if (bytes == 0) return Allocation{nullptr, Buffer()};
  ++tally().allocations;
  std::byte* data = allocate_on_device(bytes);
  if (data == nullptr) return std::nullopt;
  return Allocation{data, Buffer(data, [](std::byte* address) {
                      const auto freeing = lock_gpus();
                      free_on_device(address);
                    })};
}

Allocation part_of(int device, const Allocation& block, int64_t offset, const TensorType& type) {
  const auto lock = lock_gpus();
  require_current(device);
  if (offset % 256 != 0) misuse("a tensor is not aligned as CUDA's libraries expect");
  device_region(block.data + offset, type.shape.product() * width(type.dtype));
  return {block.data + offset, block.owner};
}

int64_t cached_bytes(int /*device*/) { return 0; }

void copy(int device, const Memory& from, const Memory& to, cudaStream_t stream) {
  const auto lock = lock_gpus();
  require_current(device);
  load_kernel(kernel_for(from, to), from.view.dtype, to.view.dtype);
  usable_stream(stream).push(copy_step(from, to));
}

void copy_together(int device, std::span<const Copy> copies, cudaStream_t stream) {
  const auto lock = lock_gpus();
  require_current(device);
  const DType from = copies.front().from.view.dtype;
  const DType to = copies.front().to.view.dtype;
  if (from == to && is_castable(from))
    misuse("torch would batch ", from, " by way of another dtype");
  load_kernel("batched", from, to);
  std::vector<std::function<bool()>> steps;
  steps.reserve(copies.size());
  for (const Copy& each : copies) {
    if (each.from.view.dtype != from || each.to.view.dtype != to ||
        kernel_for(each.from, each.to) == "strided") {
      misuse("torch would run this batch one copy at a time, with other kernels");
    }
    steps.push_back(copy_step(each.from, each.to));
  }
  // A batch has no order, so the stand-in takes the less obvious one.
  usable_stream(stream).push([all = std::move(steps)] {
    return std::all_of(all.rbegin(), all.rend(), [](const auto& step) { return step(); });
  });
}

}  // namespace tpload::tensor_ops
