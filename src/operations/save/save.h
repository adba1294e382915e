#pragma once

#include "operations/save/output_folder.h"
#include "pipeline/check/held_bands.h"
#include "pipeline/fitting/slot.h"
#include "pipeline/hardware/caller.h"

namespace tpload {

/// What a rank's tensors are slices of: all that saving them needs, without the source's weights.
struct Origin {
  Checkpoint checkpoint;
  Placement placement;
  int rank = 0;
  int gpu = -1;                   ///< The rank's own, to which a caller's stream belongs.
  std::vector<std::size_t> held;  ///< Into the checkpoint's tensors.
  bool checked = false;           ///< Whether the load compared the source with its digests.
};

/// Refuses what `save_ranks` would, so that a caller can find out before the load: modules on disk,
/// and a folder that holds the source.
void require_saveable(const Checkpoint& checkpoint, const Placement& placement,
                      const OutputFolder& folder);

/// Collective. Every rank writes all that it holds; the folder is then a checkpoint itself.
/// `job` may be a later one than that which loaded the tensors, over the same ranks. It begins and
/// finishes `folder`. Unless the load checked its source, a damaged one is refused here. Like
/// `save_weights`, it returns its warnings.
std::vector<std::string> save_ranks(Job& job, const Checkpoint& checkpoint,
                                    const Placement& placement, std::span<const HeldTensor> held,
                                    bool source_checked, int64_t staging, OutputFolder& folder);

/// Collective. `tensors` are those of a load, by name, with any values; each is contiguous.
std::vector<std::string> save_weights(Job& job, const Origin& origin,
                                      const std::vector<Slot>& tensors, const std::string& path,
                                      const Options& options, bool force, const Caller& caller);

}  // namespace tpload
