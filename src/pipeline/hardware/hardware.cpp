#include "pipeline/hardware/hardware.h"

#include <thread>

#include "core/environment.h"
#include "core/errors.h"
#include "job/gather.h"
#include "job/launcher.h"
#include "job/runtimes.h"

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

void choose_gpu(const DeviceSettings& settings, int usual_gpu, OwnEquipment& own) {
  Equipment& equipment = own.equipment;
  const GpuSupport support = find_gpu_support();
  if (support.runtime == nullptr) {
    if (settings.device == DeviceKind::cuda || settings.gpu) {
      throw refusal("--device cuda needs a GPU, and ", support.why_not, "; or use --device cpu");
    }
    if (support.gpu_present) own.warnings.push_back("the GPU goes unused: " + support.why_not);
    equipment.why_no_gpu = support.why_not;
    return;
  }
  own.runtime = support.runtime;
  const int count = own.runtime->device_count();
  equipment.gpu = settings.gpu.value_or(usual_gpu % std::max(count, 1));
  if (equipment.gpu < 0 || equipment.gpu >= count) {
    throw refusal("--gpu ", equipment.gpu, " is not there: this rank sees ", counted(count, "GPU"));
  }
  const GpuInfo card = own.runtime->describe(equipment.gpu);
  equipment.gpu_uuid = card.uuid;
  equipment.reader_cpus = cpus_near(card.pci_bus_id, equipment.reader_cpus);
}

}  // namespace

int local_rank(const Job& job) {
  // The launcher's count holds on a sub-communicator too, but not where its tasks spawned the
  // ranks.
  if (const Launcher launcher = detect_launcher();
      launcher.local_rank && launcher.size >= job.size()) {
    return *launcher.local_rank;
  }
  int earlier = 0;
  for (int rank = 0; rank < job.rank(); ++rank)
    earlier += job.host(rank) == job.host(job.rank()) ? 1 : 0;
  return earlier;
}

OwnEquipment find_equipment(const DeviceSettings& settings, int usual_gpu) {
  const Cpus allowed = allowed_cpus();
  OwnEquipment own{{.nccl_host = environment("NCCL_HOSTID").value_or(""),
                    .reader_cpus = allowed,
                    .on_one_core = is_one_core_of_several(allowed)}};
  if (settings.device == DeviceKind::cpu) {
    own.equipment.why_no_gpu = "it was given --device cpu";
  } else {
    choose_gpu(settings, usual_gpu, own);
  }
  return own;
}

std::vector<GpuConflict> gpu_conflicts(const Job& job, const std::vector<Equipment>& by_rank) {
  std::vector<GpuConflict> conflicts;
  std::vector<int> with;
  std::vector<int> without;
  std::map<std::pair<std::string, std::string>, int> user_of;
  for (int rank = 0; rank < job.size(); ++rank) {
    const Equipment& equipment = by_rank[rank];
    (equipment.gpu < 0 ? without : with).push_back(rank);
    if (equipment.gpu < 0) continue;
    // NCCL takes ranks with different NCCL_HOSTIDs for different machines, which tests rely on.
    const auto [user, first] = user_of.try_emplace({equipment.gpu_uuid, equipment.nccl_host}, rank);
    if (first) continue;
    conflicts.push_back(
        {{user->second, rank},
         cat(job.describe(user->second), " and ", job.describe(rank), " share the GPU ",
             equipment.gpu_uuid, "; start one rank for each GPU (with Slurm, --gpus-per-node ",
             "as many as --ntasks-per-node), check CUDA_VISIBLE_DEVICES, or pass --device cpu")});
  }
  if (!with.empty() && !without.empty()) {
    conflicts.insert(
        conflicts.begin(),
        {without, cat(job.describe(with.front()), " uses a GPU, and there is none for ",
                      job.describe(without), " (", by_rank[without.front()].why_no_gpu,
                      "); give every rank one, or pass --device cpu to all")});
  }
  return conflicts;
}

std::string binding_hint(const Job& job, const std::vector<Equipment>& by_rank) {
  std::vector<int> bound;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (by_rank[rank].on_one_core) bound.push_back(rank);
  }
  if (bound.empty()) return "";
  return cat(job.describe(bound), bound.size() > 1 ? " are each" : " is",
             " bound to one core, which starves the reader threads; pass --bind-to none to ",
             "mpirun, or --cpus-per-task to srun");
}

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
