#include "load/hardware.h"

#include <thread>

#include "core/errors.h"
#include "core/wire.h"
#include "load/equipment.h"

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

/// A lone process may hold stages on all its GPUs, and then no NUMA node is the near one.
bool may_use_several_gpus(const Job& job, const Options& options) {
  return job.size() == 1 && !options.gpu &&
         (!options.device_map.empty() || !options.max_memory.empty() || options.pp > 1);
}

}  // namespace

Hardware choose_hardware(Job& job, const Options& options) {
  OwnEquipment own = find_equipment(options, local_rank(job));
  if (may_use_several_gpus(job, options)) own.equipment.reader_cpus = allowed_cpus();
  std::vector<Equipment> by_rank;
  by_rank.reserve(job.size());
  for (const std::string& bytes : job.all_gather(to_wire(own.equipment)))
    by_rank.push_back(from_wire<Equipment>(bytes));

  if (const auto conflicts = gpu_conflicts(job, by_rank); !conflicts.empty())
    throw refusal(conflicts.front().message);
  if (std::string hint = binding_hint(job, by_rank); !hint.empty())
    own.warnings.push_back(std::move(hint));
  Hardware hardware{.runtime = own.runtime,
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

std::unique_ptr<Transport> connect_gpus(Job& job, GpuRuntime& runtime, int gpu) {
  const std::string id = job.broadcast(job.rank() == 0 ? runtime.new_nccl_id() : "");
  return runtime.connect(gpu, id, job.rank(), job.size());
}

}  // namespace tpload
