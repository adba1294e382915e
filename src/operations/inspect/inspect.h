#pragma once

#include <tpload/options.h>

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Reads its headers, as this process alone sees them.
Checkpoint inspect_checkpoint(const std::string& path, const Options& options);

/// What `tpload inspect --json` prints.
std::string inspection_json(const Checkpoint& checkpoint);

}  // namespace tpload
