#pragma once

#include "placement/placement.h"
#include "plan/request.h"

namespace tpload {

/// All that the options decide: a request that lacks only its demands.
PlanRequest blank_request(const Options& options, const Mesh& mesh, std::vector<FileTraits> files,
                          bool on_host);

/// The tensors that go to one memory of each rank. A load runs its passes one after another.
struct Pass {
  struct Slot {
    std::size_t tensor = 0;
    std::vector<int> stages;
  };

  /// In a job, stage 0 stands for every rank's own.
  Home home;
  std::vector<Slot> slots;

  /// Completes a blank request. The result borrows from this, and from the last two arguments.
  PlanRequest request(PlanRequest blank, const Checkpoint& checkpoint,
                      const Placement& placement) const;
};

/// In the order of their homes, so the disk's is last. None is empty.
std::vector<Pass> passes_of(const Placement& placement);

}  // namespace tpload
