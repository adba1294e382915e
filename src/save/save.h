#pragma once

#include "load/loader.h"
#include "save/output_folder.h"

namespace tpload {

/// Collective. Every rank writes all that it holds; the folder is then a checkpoint itself.
void save_ranks(Loader& loaded, OutputFolder& folder);

}  // namespace tpload
