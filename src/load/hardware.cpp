#include "load/hardware.h"

#include <sched.h>

#include <fstream>

#include "core/environment.h"
#include "core/errors.h"
#include "core/wire.h"
#include "job/launcher.h"
#include "job/runtimes.h"

namespace tpload {
namespace {

/// What the ranks tell each other.
struct Equipment {
  std::string gpu;  ///< Its UUID; empty without one.
  std::string nccl_host;
  std::string cpu_mask;

  auto fields() { return std::tie(gpu, nccl_host, cpu_mask); }
};

int local_rank(const Job& job) {
  // The launcher's count holds on a sub-communicator too.
  if (const auto known = detect_launcher().local_rank) return *known;
  int earlier = 0;
  for (int rank = 0; rank < job.rank(); ++rank)
    earlier += job.host(rank) == job.host(job.rank()) ? 1 : 0;
  return earlier;
}

void choose_gpu(const Job& job, const Options& options, Hardware& hardware) {
  const GpuSupport support = find_gpu_support();
  if (support.runtime == nullptr) {
    if (options.device == DeviceKind::cuda || options.gpu) {
      throw refusal("--device cuda needs a GPU, and ", support.why_not, "; or use --device cpu");
    }
    if (support.gpu_present) hardware.warnings.push_back("the GPU goes unused: " + support.why_not);
    return;
  }
  hardware.runtime = support.runtime;
  const int count = support.runtime->device_count();
  hardware.gpu = options.gpu.value_or(local_rank(job) % count);
  if (hardware.gpu < 0 || hardware.gpu >= count) {
    throw refusal("--gpu ", hardware.gpu, " is not there: this rank sees ", counted(count, "GPU"));
  }
}

void require_one_gpu_each(const Job& job, const std::vector<Equipment>& all) {
  std::map<std::pair<std::string, std::string>, int> user_of;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (all[rank].gpu.empty() != all[0].gpu.empty()) {
      const int with = all[0].gpu.empty() ? rank : 0;
      throw refusal(job.describe(with), " uses a GPU, and ", job.describe(rank - with),
                    " does not; give every rank one, or pass --device cpu to all");
    }
    // NCCL takes ranks with different NCCL_HOSTIDs for different machines, which tests rely on.
    const auto [user, first] = user_of.try_emplace({all[rank].gpu, all[rank].nccl_host}, rank);
    if (!first && !all[rank].gpu.empty()) {
      throw refusal(
          job.describe(user->second), " and ", job.describe(rank), " share the GPU ", all[rank].gpu,
          "; start one rank for each GPU (with Slurm, --gpus-per-task=1 or --gpus-per-node), ",
          "or pass --device cpu");
    }
  }
}

}  // namespace

Hardware choose_hardware(Job& job, const Options& options) {
  Hardware hardware;
  if (options.device != DeviceKind::cpu) choose_gpu(job, options, hardware);
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);

  const Equipment own{
      hardware.runtime != nullptr ? hardware.runtime->describe(hardware.gpu).uuid : "",
      environment("NCCL_HOSTID").value_or(""),
      std::string(reinterpret_cast<const char*>(&allowed), sizeof allowed)};
  std::vector<Equipment> all;
  for (const std::string& bytes : job.all_gather(to_wire(own)))
    all.push_back(from_wire<Equipment>(bytes));
  require_one_gpu_each(job, all);

  int sharers = 0;
  for (int rank = 0; rank < job.size(); ++rank) {
    sharers += job.host(rank) == job.host(job.rank()) && all[rank].cpu_mask == own.cpu_mask ? 1 : 0;
  }
  hardware.cpus = std::max(1, CPU_COUNT(&allowed) / sharers);
  return hardware;
}

int64_t peak_rss() {
  // getrusage would count the launcher's memory from before the exec.
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) break;
  }
  return kibibytes * kKiB;
}

}  // namespace tpload
