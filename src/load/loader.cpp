#include "load/loader.h"

#include "core/errors.h"
#include "device/host_device.h"
#include "formats/open_catalog.h"
#include "load/agreement.h"
#include "load/option_table.h"
#include "load/report.h"

namespace tpload {

Loader::Loader(Job& job, const std::string& path, const Options& options)
    : job_(job), options_(options) {
  validate(options);
  require_same_options(job, options);
  const Mesh mesh = mesh_for_job(options, job.size());
  hardware_ = choose_hardware(job, options);

  job.enter("open");
  started_at_ = now();
  storage_ = std::make_unique<JobStorage>(job, resolve_checkpoint_path(path));
  checkpoint_ = open_checkpoint(*storage_, storage_->path(), options.model);
  const double opened_at = timeline_.add("open", started_at_);

  job.enter("plan");
  placement_ = place(checkpoint_, mesh, options);
  require_same_inputs(job, checkpoint_, placement_);
  mover_ =
      std::make_unique<Mover>(job, *storage_, checkpoint_.files, hardware_, options, timeline_);
  timeline_.add("plan", opened_at);
}

void Loader::load() {
  const double began_at = now();
  device_ = hardware_.runtime != nullptr ? hardware_.runtime->open(hardware_.gpu, nullptr)
                                         : make_host_device(mover_->pool());
  PlanRequest request = mover_->blank_request(placement_.mesh, device_->is_host());
  request.demands.reserve(checkpoint_.tensors.size());
  for (std::size_t i = 0; i < checkpoint_.tensors.size(); ++i) {
    const PlacedTensor& placed = placement_.tensors[i];
    request.demands.push_back({checkpoint_.tensors[i].pieces, placed.slicing.get(), placed.stages});
  }
  const Plan plan = make_plan(request, job_.rank());
  const double planned_at = timeline_.add("plan", began_at);

  job_.enter("load", job_bytes_to_read(request));
  mover_->run(plan, *device_, [&] {
    Mover::Destination destination{allocate(*device_), held_};
    timeline_.add("allocate", planned_at);
    return destination;
  });
}

std::vector<Target> Loader::allocate(Device& device) {
  std::vector<Target> targets;
  std::vector<TensorType> types;
  targets.reserve(checkpoint_.tensors.size());
  for (std::size_t i = 0; i < checkpoint_.tensors.size(); ++i) {
    const TensorType type{placement_.tensors[i].dtype, placement_.shape(job_.rank(), i)};
    targets.push_back({&checkpoint_.tensors[i].name,
                       {nullptr, View::dense(Box::whole(type.shape), type.dtype)},
                       !options_.allow_overflow});
    if (!placement_.holds(job_.rank(), i)) continue;
    types.push_back(type);
    held_.push_back({i, type, {}, &device});
  }
  auto held = held_.end() - std::ssize(types);
  for (Allocation& allocation : device.allocate(types)) {
    targets[held->index].memory.base = allocation.data;
    (held++)->allocation = std::move(allocation);
  }
  return targets;
}

Report Loader::report() {
  const RankReport own{.rank = job_.rank(),
                       .host = job_.host(job_.rank()),
                       .device = device_->name(),
                       .bytes_read = mover_->bytes_read(),
                       .bytes_sent = mover_->bytes_sent(),
                       .bytes_placed = placement_.bytes_placed(job_.rank()),
                       .bytes_from_storage = mover_->files().bytes_from_storage(),
                       .read_calls = mover_->files().read_calls(),
                       .peak_rss = peak_rss(),
                       .seconds = mover_->finished_at() - started_at_,
                       .phases = timeline_.seconds_by_phase()};
  std::vector<std::string> warnings = hardware_.warnings;
  if (const std::string missing = missing_tensors_warning(checkpoint_); !missing.empty())
    warnings.push_back(missing);
  return gather_report(job_, own, mover_->transport_name(), warnings);
}

}  // namespace tpload
