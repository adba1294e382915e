#pragma once

#include <tpload/report.h>

#include "load/mover.h"

namespace tpload {

/// A checkpoint that a job has opened, with the means to move its weights. It is made inside
/// `Job::run`.
class Source {
 public:
  /// Collective. Checks the options, chooses this rank's GPU, and reads the headers. `job` and
  /// `options` outlive it.
  Source(Job& job, const std::string& path, const Options& options,
         const LayoutChoice& choose_layout = {}, const Caller& caller = {});

  Job& job() { return job_; }
  const Options& options() const { return options_; }
  const Hardware& hardware() const { return hardware_; }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  Storage& storage() { return *storage_; }
  Mover& mover() { return *mover_; }
  Timeline& timeline() { return timeline_; }

  /// A local GPU, or host memory for -1. It must not outlive this.
  std::unique_ptr<Device> open_device(int gpu);

  void warn(std::string warning) { warnings_.push_back(std::move(warning)); }

  /// Collective.
  Report report(const std::string& device, int64_t bytes_placed);

 private:
  Job& job_;
  const Options& options_;
  Hardware hardware_;
  std::vector<std::string> warnings_;
  Timeline timeline_;
  double started_at_ = 0;
  std::unique_ptr<JobStorage> storage_;
  Checkpoint checkpoint_;
  std::unique_ptr<Mover> mover_;
};

}  // namespace tpload
