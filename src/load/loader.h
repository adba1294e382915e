#pragma once

#include <tpload/report.h>

#include "load/source.h"
#include "placement/placement.h"

namespace tpload {

/// One of this rank's tensors, in memory.
struct HeldTensor {
  std::size_t index = 0;  ///< Into the checkpoint's tensors.
  TensorType type;
  Allocation allocation;
  Device* device = nullptr;
};

/// One rank's part of a load, from the headers to the report. Every call is collective, and is
/// made inside `Job::run`.
class Loader {
 public:
  /// Opens the checkpoint, and decides who holds what. `job` and `options` outlive it.
  Loader(Job& job, const std::string& path, const Options& options);

  /// Brings in this rank's tensors.
  void load();

  Report report();

  Source& source() { return source_; }
  const Checkpoint& checkpoint() const { return source_.checkpoint(); }
  const Placement& placement() const { return placement_; }
  const std::vector<HeldTensor>& held() const { return held_; }

 private:
  std::vector<Target> allocate(Device& device);

  Job& job_;
  const Options& options_;
  Source source_;
  Placement placement_;
  std::unique_ptr<Device> device_;
  std::vector<HeldTensor> held_;
};

}  // namespace tpload
