#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// What `tpload inspect --json` prints.
std::string inspection_json(const Checkpoint& checkpoint);

}  // namespace tpload
