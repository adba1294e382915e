#pragma once

#include "pipeline/hardware/hardware.h"
#include "placement/device_map.h"
#include "placement/mesh.h"

namespace tpload {

enum class FreeMemory : std::uint8_t {
  /// To fill: ranks on a host share its memory equally.
  assured,
  /// To refuse by: no rank could get more, even if the other stages took nothing.
  at_most,
};

/// Collective. What is free on the poorest rank of each home. `gpus` has the GPU
/// of each stage that this rank holds, in order, or -1 for host memory.
Budgets free_memory(Job& job, const Hardware& hardware, const Mesh& mesh,
                    const std::vector<int>& gpus, FreeMemory kind);

}  // namespace tpload
