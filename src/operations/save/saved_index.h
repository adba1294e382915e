#pragma once

#include "formats/saved/manifest.h"
#include "operations/save/output_folder.h"
#include "pipeline/check/tensor_digests.h"
#include "placement/placement.h"

namespace tpload {

/// Collective. Ends a saved folder whose weights are on the disk: with the side files, and last the
/// manifest. `files` are those that this process wrote. Returns what `write_side_files` does.
std::vector<std::string> write_saved_index(Job& job, const Checkpoint& checkpoint,
                                           const Placement& placement,
                                           const std::vector<Manifest::RankFile>& files,
                                           const TensorDigests& digests, OutputFolder& folder);

}  // namespace tpload
