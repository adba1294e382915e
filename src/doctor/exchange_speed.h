#pragma once

#include "doctor/checkup.h"

namespace tpload {

/// Collective. What this rank sends while it receives as much, and all others do the same: over
/// NCCL between GPUs, or with no `runtime` between host memories. A pair is as slow as its slower
/// rank, so each rank tries several partners, on other hosts if there are any, and keeps its best.
Speed measure_exchange(Job& job, GpuRuntime* runtime, int gpu);

}  // namespace tpload
