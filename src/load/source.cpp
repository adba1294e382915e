#include "load/source.h"

#include "device/host_device.h"
#include "formats/checkpoint_path.h"
#include "load/agreement.h"
#include "load/memory_limits.h"
#include "load/option_table.h"
#include "load/report.h"
#include "load/trace.h"

namespace tpload {

Source::Source(Job& job, const std::string& path, const Options& options,
               const LayoutChoice& choose_layout, const Caller& caller)
    : job_(job), options_(options) {
  validate(options);
  require_same_options(job, options);
  hardware_ = choose_hardware(job, options, caller);
  warnings_ = hardware_.warnings;

  job.enter("open");
  started_at_ = now();
  storage_ = std::make_unique<JobStorage>(job, resolve_checkpoint_path(path));
  checkpoint_ = open_checkpoint(*storage_, storage_->path(), options, choose_layout);
  for (std::string& warning : warnings_of(checkpoint_)) warn(std::move(warning));
  mover_ =
      std::make_unique<Mover>(job, *storage_, checkpoint_.files, hardware_, options, timeline_);
  timeline_.add("open", started_at_);
  job.enter("plan");
}

std::unique_ptr<Device> Source::open_device(int gpu) {
  if (gpu < 0) return make_host_device(mover_->pool());
  return hardware_.runtime->open(gpu, hardware_.caller.allocator,
                                 gpu == hardware_.gpu ? options_.cuda_stream : nullptr);
}

Report Source::report(const std::string& device, int64_t bytes_placed) {
  const RankReport own{.rank = job_.rank(),
                       .host = job_.host(job_.rank()),
                       .device = device,
                       .bytes_read = mover_->bytes_read(),
                       .bytes_sent = mover_->bytes_sent(),
                       .bytes_placed = bytes_placed,
                       .bytes_from_storage = mover_->files().bytes_from_storage(),
                       .read_calls = mover_->files().read_calls(),
                       .peak_rss = peak_rss(),
                       .seconds = std::max(mover_->finished_at() - started_at_, 0.0),
                       .phases = timeline_.seconds_by_phase()};
  write_trace(job_, timeline_, options_.trace);
  return gather_report(job_, own, mover_->transport_name(), warnings_, timeline_);
}

}  // namespace tpload
