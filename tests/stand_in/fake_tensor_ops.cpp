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

void load_kernel(const View& from, const View& to) {
  static std::set<std::tuple<int, DType, DType, bool>> loaded;
  const bool contiguous = from.is_dense() && to.is_dense();
  const bool is_new = loaded.emplace(current_device(), from.dtype, to.dtype, contiguous).second;
  if (is_new && nccl_groups_in_flight(current_device()) > 0) {
    misuse("the ", contiguous ? "contiguous" : "strided", " kernel from ", from.dtype, " to ",
           to.dtype, " first ran while an NCCL group is in flight, which can deadlock");
  }
}

Memory on_host(const Region& region, View view) {
  view.offset = 0;
  return {region.bytes().data(), view};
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
  std::byte* data = allocate_on_device(bytes);
  if (data == nullptr) return std::nullopt;
  return Allocation{data, Buffer(data, [](std::byte* address) {
                      const auto freeing = lock_gpus();
                      free_on_device(address);
                    })};
}

int64_t cached_bytes(int /*device*/) { return 0; }

void copy(int device, const Memory& from, const Memory& to, cudaStream_t stream) {
  const auto lock = lock_gpus();
  require_current(device);
  if (from.view.box.shape != to.view.box.shape) misuse("a copy between unequal shapes");
  load_kernel(from.view, to.view);
  usable_stream(stream).push([source = device_region(from.data(), from.view.span()),
                              target = device_region(to.data(), to.view.span()), from, to] {
    copy_elements(on_host(source, from.view), on_host(target, to.view));
    return true;
  });
}

}  // namespace tpload::tensor_ops
