#pragma once

#include "pipeline/live/offer.h"

// What a transfer refuses beyond a load, all before a byte moves.

namespace tpload {

/// Unless some rank holds each element that any rank wants.
void require_holders(const Checkpoint& source, const Placement& placement);

/// A target that shares memory with the source would change it.
void require_apart(const Offer& own, const std::vector<Slot>& targets);

/// Collective. Plain tensors pass for replicas, and ranks' slices of one shape would too. So the
/// start of each matrix is compared.
void require_true_replicas(Mover& mover, const Offer& own);

}  // namespace tpload
