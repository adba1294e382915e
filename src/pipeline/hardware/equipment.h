#pragma once

#include "pipeline/hardware/hardware.h"

// The steps of `choose_hardware`, apart, for those who would rather show a fault than stop at it.

namespace tpload {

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
