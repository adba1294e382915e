#pragma once

#include "engine/engine.h"
#include "job/job_storage.h"
#include "pipeline/hardware/gpu_link.h"
#include "pipeline/move/gpu_tap.h"
#include "pipeline/move/passes.h"

namespace tpload {

/// Moves weights from a checkpoint's files into memory, for one rank of a job. It owns the reader
/// threads and open files, and sees to it that a failure ends every rank's part cleanly.
class Mover {
 public:
  /// Collective: it probes the storage. The job, the hardware and the timeline outlive it.
  Mover(Job& job, JobStorage& storage, const std::vector<SourceFile>& files,
        const Hardware& hardware, const MoveSettings& settings, Timeline& timeline);

  /// Collective. For files that are tensors of their `holders`, of which `own` has this rank's.
  Mover(Job& job, std::shared_ptr<MemoryFile> own, const std::vector<SourceFile>& files,
        const std::vector<std::vector<int>>& holders, const Hardware& hardware,
        const MoveSettings& settings, Timeline& timeline);

  Job& job() { return job_; }
  const MoveSettings& settings() const { return settings_; }
  WorkerPool& pool() { return *pool_; }
  const SourceFiles& files() const { return *files_; }

  /// A local GPU, or host memory for -1. It must not outlive this.
  std::unique_ptr<Device> open_device(int gpu);

  /// Under `--exchange auto`, its exchange is off if that is not worth NCCL's start. It borrows
  /// from the arguments.
  PlanRequest request_for(const Pass& pass, const Checkpoint& checkpoint,
                          const Placement& placement) const;

  struct Destination {
    std::vector<Target> targets;

    /// Keeps their memory alive. It is leaked if a failure leaves a device or a lost peer writing.
    std::any owner;

    /// If set, it gives the targets their memory. On a GPU, NCCL's start, pinning and the first
    /// reads go on meanwhile.
    std::function<void(std::span<Target>)> allocate;
  };

  /// Runs a plan; collective if its job exchanges anything. `gpu` is the device's, or -1.
  void run(const Plan& plan, Device& device, int gpu, Destination destination);

  /// A box of a tensor, and the host memory that is to hold it.
  struct Wanted {
    const LogicalTensor* tensor = nullptr;
    Memory memory;  ///< Its box is in the whole tensor's coordinates; it casts to its dtype.
  };

  /// This rank alone reads some boxes: for work that streams through a bounded buffer.
  void read(std::span<const Wanted> wanted);

  /// It follows the plans that run from now on; null for none.
  void set_observer(Observer* observer) { observer_ = observer; }

  /// Of all the plans that have run.
  int64_t bytes_read() const { return bytes_read_; }
  int64_t bytes_sent() const { return bytes_sent_; }
  const std::string& transport_name() const { return transport_name_; }

  /// When this rank's last byte was in place.
  double finished_at() const { return finished_at_; }

 private:
  void start_readers(bool all_cached);
  void require_readable(const Plan& plan) const;
  std::shared_ptr<Engine> make_engine(const Plan& plan, Device& device, int gpu,
                                      std::span<const Target> targets);
  const MemoryFile* prepare_own_tensors(int gpu);

  Job& job_;
  const Hardware& hardware_;
  MoveSettings settings_;
  Timeline& timeline_;
  Observer* observer_ = nullptr;
  std::vector<FileTraits> traits_;
  std::unique_ptr<SourceFiles> files_;
  std::shared_ptr<MemoryFile> own_tensors_;
  std::map<int, GpuTap> taps_;
  std::vector<Bounce> bounces_;
  int64_t factor_bytes_ = 0;
  std::unique_ptr<WorkerPool> pool_;
  GpuLink gpu_link_;
  Transport* transport_ = nullptr;

  int64_t bytes_read_ = 0;
  int64_t bytes_sent_ = 0;
  std::string transport_name_ = "none";
  double finished_at_ = 0;
};

}  // namespace tpload
