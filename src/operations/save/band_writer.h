#pragma once

#include "operations/save/output_folder.h"
#include "operations/save/weight_file.h"
#include "pipeline/check/tensor_digests.h"

namespace tpload {

/// Fills some files of a folder at once. It reads each tensor once, in bands, and cuts every band
/// into the files' parts. It returns once the files are on the disk, and adds their records.
/// `digests` may be null; it gets the shares whose first holder is among the files' ranks.
void write_in_bands(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
                    std::span<const PlannedFile> planned, OutputFolder& folder,
                    TensorDigests* digests, std::vector<Manifest::RankFile>& records);

}  // namespace tpload
