#pragma once

#include "pipeline/live/offer.h"

namespace tpload {

/// All ranks' offers as a checkpoint. It has a file for each set of replicas, which only they see.
/// Unlike a stored one's, its tensors may have holes.
struct Inventory {
  /// Collective. It holds no address, so it serves any later offers with the same holdings.
  Inventory(Job& job, const Offer& own, const std::string& layout, const LayoutChoice& choose);

  /// What this rank sees of the files.
  std::shared_ptr<MemoryFile> own_file(const Offer& own) const;

  std::shared_ptr<Checkpoint> checkpoint;
  std::vector<std::vector<int>> holders;  ///< By file.
  std::vector<int64_t> own_offsets;       ///< By holding of this rank.
};

}  // namespace tpload
