#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

inline constexpr int kLargestListedTp = 256;

/// What `tpload inspect --json` prints.
std::string inspection_json(const Checkpoint& checkpoint);

}  // namespace tpload
