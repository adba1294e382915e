#pragma once

#include "job/gpu_runtime.h"
#include "job/job.h"
#include "pipeline/hardware/caller.h"
#include "system/cpus.h"

namespace tpload {

struct DeviceSettings {
  DeviceKind device = DeviceKind::automatic;
  std::optional<int> gpu;
  bool has_stages = false;  ///< Whether a map or a pipeline is asked for.
};

/// What this rank runs on.
struct Hardware {
  Caller caller;
  GpuRuntime* runtime = nullptr;  ///< Null on the host path.
  int gpu = -1;
  std::shared_future<void> waking;  ///< The GPU's context, made while the headers are read.

  Cpus reader_cpus;  ///< For reader threads and pinned memory: those near its GPU, if it has one.
  int cpus = 1;      ///< Its share of those, where ranks overlap.
  std::vector<std::string> warnings;
};

/// Collective. Refuses a job in which only some ranks have a GPU, or two share one.
Hardware choose_hardware(Job& job, const DeviceSettings& settings, const Caller& caller);

}  // namespace tpload
