#pragma once

#include "load/loader.h"
#include "save/output_folder.h"

namespace tpload {

/// Collective. Every rank writes all that it holds; the folder is then a checkpoint itself.
void save_ranks(Job& job, const Checkpoint& checkpoint, const Placement& placement,
                std::span<const HeldTensor> held, const Options& options, OutputFolder& folder);

}  // namespace tpload
