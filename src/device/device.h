#pragma once

#include <any>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/pending.h"
#include "core/view.h"

namespace tpload {

struct TensorType {
  DType dtype = DType::uint8;
  Dims shape;
};

/// A contiguous tensor's memory. `owner` keeps it alive: a `std::shared_ptr<std::byte>` on the
/// host, an `at::Tensor` on a GPU.
struct Allocation {
  std::byte* data = nullptr;
  std::any owner;
};

/// Memory for weights in flight, freed with the last copy of the pointer.
using Buffer = std::shared_ptr<std::byte>;

/// Between two views of one device's memory, of equal shape; it casts if their dtypes differ.
/// `from` is dense.
struct Copy {
  Memory from;
  Memory to;
  /// If set, the name to give in the error should a finite value become infinite. Only the host
  /// looks: for a GPU, the values are checked as they are read.
  const std::string* must_stay_finite = nullptr;
};

/// Where tensors end up: host memory or one GPU. One thread drives it. Separate calls may run in
/// any order; what depends on another waits until that one's Pending is done.
class Device {
 public:
  virtual ~Device() = default;

  /// "cpu" or "cuda:0".
  virtual std::string name() const = 0;

  /// Whether reader threads can write to this device's memory.
  virtual bool is_host() const = 0;

  /// One allocation per tensor, each to be freed on its own.
  virtual std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) = 0;

  /// Staging on this device.
  virtual Buffer device_buffer(int64_t bytes) = 0;

  /// Host staging for `upload` and `download`: pinned, for a GPU.
  virtual Buffer host_buffer(int64_t bytes) = 0;

  /// Called after all allocation and before the first exchange, with each (from, to) pair of dtypes
  /// that `place` will meet. A GPU loads its kernels now, since loading one can wait on a blocked
  /// NCCL kernel, and orders its streams after the caller's.
  virtual void prepare(const std::vector<std::pair<DType, DType>>& copies) = 0;

  virtual PendingPtr upload(std::byte* device, const std::byte* host, int64_t bytes) = 0;
  virtual PendingPtr download(std::byte* host, const std::byte* device, int64_t bytes) = 0;
  virtual PendingPtr place(std::vector<Copy> copies) = 0;

  /// Each region is dense.
  virtual PendingPtr zero(std::vector<Memory> regions) = 0;

  /// After a failure: waits a short while for queued work. False if some may still touch memory,
  /// which must then never be freed.
  virtual bool settle() noexcept = 0;
};

}  // namespace tpload
