#pragma once

#include <tpload/report.h>

#include "load/passes.h"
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

/// One rank's part of a load, from the headers to the report. The constructor, `load` and `report`
/// are collective, and are called inside `Job::run`.
class Loader {
 public:
  /// Opens the checkpoint, and decides who holds what. `job` and `options` outlive it.
  Loader(Job& job, const std::string& path, const Options& options,
         const LayoutChoice& choose_layout = {}, const Caller& caller = {});

  /// Brings in this rank's tensors. Before it reads any, it refuses what cannot fit.
  void load();

  Report report();

  Source& source() { return source_; }
  const Checkpoint& checkpoint() const { return source_.checkpoint(); }
  const Placement& placement() const { return placement_; }
  const DeviceMap& device_map() const { return placement_.device_map; }

  /// In the checkpoint's order. Those on disk are not among them.
  const std::vector<HeldTensor>& held() const { return *held_; }

  /// The local GPU of a stage that this rank holds; -1 if the stage is in host memory.
  int gpu_of(int stage) const;

  /// Where this rank's tensors on disk go; empty if it has none.
  std::string offload_folder() const;

 private:
  std::vector<int> gpus_in_use() const;
  void budget_from_free_memory(const Mesh& mesh);
  void require_room();
  std::vector<std::size_t> tensors_on_disk() const;
  void run_pass(const Pass& pass, const PlanRequest& request);
  std::vector<Target> targets_of(const Pass& pass, bool is_reread) const;
  void allocate(const Pass& pass, Device& device, std::span<Target> targets);

  Job& job_;
  const Options& options_;
  Source source_;
  MapRequest request_;
  Placement placement_;
  std::map<int, std::unique_ptr<Device>> devices_;  ///< By GPU; the host is -1.
  /// Shared, so that a failed pass can keep what a device may still write to.
  std::shared_ptr<std::vector<HeldTensor>> held_ = std::make_shared<std::vector<HeldTensor>>();
};

}  // namespace tpload
