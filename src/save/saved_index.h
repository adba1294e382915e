#pragma once

#include "formats/manifest.h"
#include "placement/placement.h"
#include "save/output_folder.h"
#include "verify/tensor_digests.h"

namespace tpload {

/// Collective. Ends a saved folder whose weights are on the disk: with the side files, and last the
/// manifest. `files` are those that this process wrote.
void write_saved_index(Job& job, const Checkpoint& checkpoint, const Placement& placement,
                       const std::vector<Manifest::RankFile>& files, const TensorDigests& digests,
                       OutputFolder& folder);

}  // namespace tpload
