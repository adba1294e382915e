#pragma once

#include "formats/catalog.h"
#include "formats/weight_sets.h"

// A job sees the sum of its ranks' folders, since each may hold a part of the checkpoint. A rank
// that was given another checkpoint must not pass for one that has no part.

namespace tpload {

/// Throws if `entry` is a file to one rank and a folder to another.
void require_same_kind(const Entry& entry);

/// Throws if a rank finds weights at `path`, but no part of `chosen`, which `catalog` has read.
void require_same_checkpoint(const std::string& path, const Entry& folder, const WeightSet& chosen,
                             const Catalog& catalog);

}  // namespace tpload
