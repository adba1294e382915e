#pragma once

#include "pipeline/fitting/slot.h"
#include "pipeline/fitting/stored_names.h"
#include "pipeline/move/mover.h"

namespace tpload {

/// A box of a whole tensor, and where it starts in one rank's tensor.
struct HeldPortion {
  Box box;
  Dims at;

  auto fields() { return std::tie(box, at); }
};

std::vector<HeldPortion> portions_of(const Slot::Region& region);
std::vector<HeldPortion> portions_of(const Slicing& slicing, int tp_index);

/// What one slot is to hold.
struct Content {
  std::size_t tensor = 0;  ///< Into the checkpoint's tensors.
  std::vector<HeldPortion> portions;
  std::optional<Box> padding;

  /// The first slot of those that are one tensor with this one; often itself.
  std::size_t leader = 0;
};

struct Matching {
  std::vector<std::optional<Content>> contents;  ///< By slot; empty for one that is left alone.

  // Over the whole job.
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Collective. Pairs the slots with the checkpoint's tensors, or refuses with a list of all that
/// does not fit on any rank.
Matching match_slots(Mover& mover, const Checkpoint& checkpoint, const StoredNames& names,
                     const Recipient& recipient, const PlaceRequest& request);

}  // namespace tpload
