#pragma once

#include <any>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/pending.h"
#include "core/view.h"

namespace tpload {

struct TensorType {
  DType dtype = DType::uint8;
  Dims shape;
};

/// A contiguous tensor's memory. `owner` keeps it alive; on a GPU, it is whatever the allocator
/// made.
struct Allocation {
  std::byte* data = nullptr;
  std::any owner;
};

/// Memory for weights in flight, freed with the last copy of the pointer.
using Buffer = std::shared_ptr<std::byte>;

/// Between two views of one device's memory, of equal shape; it casts if their dtypes differ.
struct Copy {
  Memory from;
  Memory to;
  /// If set, the name to give in the error should a finite value become infinite.
  const std::string* must_stay_finite = nullptr;
};

/// Between a `host_buffer` and the device, either way.
struct Passage {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t bytes = 0;
};

/// Runs one batch of copies at a time on its device, which outlives it.
class Copier {
 public:
  virtual ~Copier() = default;

  /// The copies follow the uploads, and run in any order. It outlives the result.
  virtual PendingPtr run(std::span<const Passage> uploads, std::vector<Copy> copies) = 0;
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

  /// One allocation per tensor.
  virtual std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) = 0;

  /// Staging on this device.
  virtual Buffer device_buffer(int64_t bytes) = 0;

  /// Host staging for uploads and downloads: pinned, for a GPU.
  virtual Buffer host_buffer(int64_t bytes) = 0;

  virtual std::unique_ptr<Copier> copier(int64_t most_copies) = 0;

  /// Called after all allocation and before the first copy or exchange. A GPU loads its kernel now,
  /// since that can wait on a blocked NCCL kernel, and waits for the caller's work.
  virtual void prepare() = 0;

  virtual PendingPtr download(std::span<const Passage> downloads) = 0;

  /// Each region is dense.
  virtual PendingPtr zero(std::vector<Memory> regions) = 0;

  /// After a failure: waits a short while for queued work. False if some may still touch memory,
  /// which must then never be freed.
  virtual bool settle() noexcept = 0;
};

}  // namespace tpload
