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

// Its steps, apart, for those who would rather show a fault than stop at it.

/// What a rank tells the others of its hardware.
struct Equipment {
  int gpu = -1;
  std::string gpu_uuid;
  std::string why_no_gpu;
  std::string nccl_host;
  Cpus reader_cpus;
  bool on_one_core = false;

  auto fields() { return std::tie(gpu, gpu_uuid, why_no_gpu, nccl_host, reader_cpus, on_one_core); }
};

struct OwnEquipment {
  Equipment equipment;
  GpuRuntime* runtime = nullptr;
  std::vector<std::string> warnings;
};

/// This rank's number among those of its host.
int local_rank(const Job& job);

/// Not collective. Refuses options that ask for a GPU which is not there. If they name none, it
/// takes `usual_gpu`, modulo the number that it sees.
OwnEquipment find_equipment(const DeviceSettings& settings, int usual_gpu);

struct GpuConflict {
  std::vector<int> ranks;  ///< Those at fault.
  std::string message;
};

/// Ranks that lack a GPU while others have one, then those that share a card.
std::vector<GpuConflict> gpu_conflicts(const Job& job, const std::vector<Equipment>& by_rank);

/// Empty unless some rank is bound to one core.
std::string binding_hint(const Job& job, const std::vector<Equipment>& by_rank);

}  // namespace tpload
