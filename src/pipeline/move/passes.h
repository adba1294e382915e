#pragma once

#include "placement/placement.h"
#include "schedule/request.h"

namespace tpload {

/// The options of the same names.
struct MoveSettings {
  Exchange exchange = Exchange::automatic;
  Io io = Io::automatic;
  int64_t staging = 0;
  std::optional<int> threads;
  bool allow_overflow = false;
  void* nccl_comm = nullptr;
  void* cuda_stream = nullptr;
  bool merges_adapters = false;
};

/// All that the settings decide: a request that lacks only its demands.
PlanRequest blank_request(const MoveSettings& settings, const Mesh& mesh,
                          std::vector<FileTraits> files, bool on_host);

/// The tensors that go to one memory of each rank. A load runs its passes one after another.
struct Pass {
  struct Slot {
    std::size_t tensor = 0;  ///< Into the placement's.
    ShortList<int> stages;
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
