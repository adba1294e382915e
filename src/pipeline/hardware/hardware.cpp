#include "pipeline/hardware/hardware.h"

#include <thread>

#include "core/errors.h"
#include "job/gather.h"
#include "pipeline/hardware/equipment.h"

namespace tpload {
namespace {

/// Each CPU is divided among the ranks of this host that read on it.
int share_of_cpus(const Job& job, const std::vector<Equipment>& by_rank) {
  std::map<int, int> users;
  int ranks_here = 0;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (job.host(rank) != job.host(job.rank())) continue;
    ++ranks_here;
    for (const int cpu : by_rank[rank].reader_cpus) ++users[cpu];
  }
  const Cpus& own = by_rank[job.rank()].reader_cpus;
  double share = own.empty() ? 1.0 * std::thread::hardware_concurrency() / ranks_here : 0;
  for (const int cpu : own) share += 1.0 / users[cpu];
  return std::max(1, static_cast<int>(share + 1e-6));
}

}  // namespace

Hardware choose_hardware(Job& job, const DeviceSettings& settings, const Caller& caller) {
  // A lone process may hold stages on all its GPUs, and then no NUMA node is the near one.
  const bool several_gpus = job.size() == 1 && !settings.gpu && settings.has_stages;
  const std::optional<int> current_gpu = several_gpus ? std::nullopt : caller.current_gpu;
  OwnEquipment own = find_equipment(settings, current_gpu.value_or(local_rank(job)));
  if (several_gpus) own.equipment.reader_cpus = allowed_cpus();
  std::vector<Equipment> by_rank = gather_items(job, std::vector{own.equipment});
  // Ranks that never chose a GPU may all have touched the first one.
  if (!gpu_conflicts(job, by_rank).empty()) {
    own = find_equipment(settings, local_rank(job));
    by_rank = gather_items(job, std::vector{own.equipment});
  }

  if (const auto conflicts = gpu_conflicts(job, by_rank); !conflicts.empty())
    throw refusal(conflicts.front().message);
  if (std::string hint = binding_hint(job, by_rank); !hint.empty())
    own.warnings.push_back(std::move(hint));
  Hardware hardware{.caller = caller,
                    .runtime = own.runtime,
                    .gpu = own.equipment.gpu,
                    .reader_cpus = own.equipment.reader_cpus,
                    .cpus = share_of_cpus(job, by_rank),
                    .warnings = std::move(own.warnings)};
  if (hardware.runtime != nullptr) {
    const ScopedAffinity near_gpu(hardware.reader_cpus);
    hardware.waking = hardware.runtime->wake(hardware.gpu);
  }
  return hardware;
}

}  // namespace tpload
