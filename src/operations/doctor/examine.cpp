#include <future>
#include <thread>

#include "checkpoint/checkpoint.h"
#include "core/address.h"
#include "core/clock.h"
#include "core/errors.h"
#include "core/wire.h"
#include "formats/checkpoint_path.h"
#include "job/job_storage.h"
#include "job/runtimes.h"
#include "operations/doctor/checkup.h"
#include "pipeline/agreement.h"
#include "pipeline/settings.h"
#include "system/memory_limits.h"

namespace tpload {
namespace {

/// `own` with what its GPU adds, and that GPU's runtime if there is one.
std::pair<RankCheckup, GpuRuntime*> look_at_gpu(RankCheckup own, const DeviceSettings& settings,
                                                int local_rank) {
  const OwnEquipment found = find_equipment(settings, local_rank);
  own.equipment = found.equipment;
  if (GpuRuntime* runtime = found.runtime) {
    own.gpu_model = runtime->describe(own.equipment.gpu).model;
    own.cuda = runtime->cuda_version();
    own.nccl = runtime->nccl_version();
    own.free_bytes = runtime->free_bytes(own.equipment.gpu, nullptr);
  }
  return {std::move(own), found.runtime};
}

int64_t free_host_bytes() { return std::ranges::min(memory_limits(), {}, &MemoryLimit::room).room; }

std::string mpi_version() {
  try {
    return load_mpi_runtime().version();
  } catch (const Error&) {
    return "";  // Only a lone process gets this far without MPI, and it needs none.
  }
}

class Examination {
 public:
  Examination(Job& job, const Options& options, Checkup& checkup)
      : job_(job), options_(options), checkup_(checkup) {
    own_ = {.host = job.host(job.rank()),
            .cpus = static_cast<int>(allowed_cpus().size()),
            .free_bytes = free_host_bytes(),
            .mpi = mpi_version()};
    share(Trait::cpus);
  }

  /// Gives the runtime of this rank's GPU if all ranks have one that NCCL can use, else null.
  GpuRuntime* check_gpus() {
    job_.enter("check devices");
    const auto look = [own = own_, settings = device_settings(options_), local = local_rank(job_)] {
      return look_at_gpu(own, settings, local);
    };
    GpuRuntime* runtime = nullptr;
    own_.equipment.why_no_gpu = "its check failed";
    if (const auto found = attempt("the GPU", look)) std::tie(own_, runtime) = *found;
    share(Trait::gpu);
    compare_equipment(job_, checkup_);
    if (!checkup_.errors.empty()) return nullptr;
    if (runtime == nullptr && options_.device == DeviceKind::automatic) {
      checkup_.warnings.push_back("no rank has a GPU, so a load would go to host memory: " +
                                  own_.equipment.why_no_gpu);
    }
    return runtime;
  }

  void check_checkpoint(const std::string& path) {
    job_.enter("check storage");
    // Opening the checkpoint is collective, so first each rank makes sure that its mount answers.
    const auto resolved = attempt(printable(path), [path] {
      std::string own_path = resolve_checkpoint_path(path);
      // A server is tried from every rank by the reads that follow.
      if (!is_address(own_path)) LocalStorage().look(own_path);
      return own_path;
    });
    if (!share(Trait::files)) return;
    const auto files = visible_files(*resolved);
    if (!files) return;
    own_.files_seen = std::ssize(*files);
    const auto speed = attempt(
        "reading " + printable(path),
        [files, rank = job_.rank(), ranks = job_.size(), cpus = own_.equipment.reader_cpus] {
          return measure_reading(*files, rank, ranks, cpus);
        });
    own_.read = speed.value_or(Speed());
    share(Trait::read);
    compare_storage(job_, checkup_);
  }

  void check_network(GpuRuntime* runtime) {
    job_.enter("check network");
    checkup_.transport = runtime != nullptr ? "nccl" : job_.host_transport().name();
    own_.exchange = measure_exchange(job_, runtime, own_.equipment.gpu);
    share(Trait::exchange);
    compare_network(job_, checkup_);
  }

 private:
  /// Runs `check` on a thread of its own, which is left behind if a mount or a driver holds it: so
  /// it must own all that it uses. Empty if it fails, and `share` then tells why.
  template <class Check>
  auto attempt(const std::string& subject, Check check) -> std::optional<decltype(check())> {
    std::packaged_task<decltype(check())()> task(std::move(check));
    auto result = task.get_future();
    std::thread(std::move(task)).detach();
    Deadline deadline(options_.timeout);
    while (result.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
      job_.poll(0, true, "checking");
      if (!deadline.has_passed()) continue;
      fault_ = cat(subject, ": no answer in ", options_.timeout,
                   " s; check for a hung mount or driver, or raise --timeout");
      return std::nullopt;
    }
    try {
      return result.get();
    } catch (...) {
      fault_ = current_error().what();
      return std::nullopt;
    }
  }

  /// Collective: brings the table up to date. False if the last check failed on any rank.
  bool share(Trait checked) {
    const auto by_rank = job_.all_gather(to_wire(own_, std::exchange(fault_, "")));
    checkup_.ranks.resize(by_rank.size());
    std::map<std::string, std::vector<int>> faults;
    for (int rank = 0; rank < job_.size(); ++rank) {
      std::string fault;
      WireReader{by_rank[rank]}(checkup_.ranks[rank], fault);
      if (!fault.empty()) faults[fault].push_back(rank);
    }
    for (const auto& [fault, ranks] : faults) {
      checkup_.errors.push_back(cat(job_.describe(ranks), ": ", fault));
      checkup_.mark(ranks, checked);
    }
    return faults.empty();
  }

  /// Collective. The weight files that this rank sees, by its own paths.
  std::optional<std::vector<SourceFile>> visible_files(const std::string& own_path) {
    JobStorage storage(job_, own_path);
    std::vector<SourceFile> all;
    try {
      all = open_checkpoint(storage, storage.path(), open_settings(options_)).files;
    } catch (const Error& error) {
      // All ranks get the same answers from the storage, and so the same error. If it is the job
      // that broke, the barrier throws.
      job_.barrier();
      checkup_.errors.emplace_back(error.what());
      return std::nullopt;
    }
    checkup_.files = std::ssize(all);
    std::vector<SourceFile> files;
    for (const SourceFile& file : all) {
      if (storage.sees(file.path)) files.push_back({storage.locate(file.path).path, file.size});
    }
    return files;
  }

  Job& job_;
  const Options& options_;
  Checkup& checkup_;
  RankCheckup own_;
  std::string fault_;
};

}  // namespace

void examine(Job& job, const std::string& path, const Options& options, Checkup& checkup) {
  require_same_options(job, options);
  Examination examination(job, options, checkup);
  GpuRuntime* runtime = examination.check_gpus();
  if (const std::string first = job.broadcast(path); !first.empty())
    examination.check_checkpoint(path.empty() ? first : path);
  if (job.size() > 1) examination.check_network(runtime);
}

}  // namespace tpload
