#include "load/loader.h"

#include "load/agreement.h"

namespace tpload {

Loader::Loader(Job& job, const std::string& path, const Options& options)
    : job_(job), options_(options), source_(job, path, options) {
  const double began_at = now();
  placement_ = place(checkpoint(), mesh_for_job(options, job.size()), options);
  require_same_inputs(job, checkpoint(), placement_);
  source_.timeline().add("plan", began_at);
}

void Loader::load() {
  const double began_at = now();
  device_ = source_.open_device(source_.hardware().gpu);
  PlanRequest request = source_.mover().blank_request(placement_.mesh, device_->is_host());
  request.demands.reserve(checkpoint().tensors.size());
  for (std::size_t i = 0; i < checkpoint().tensors.size(); ++i) {
    const PlacedTensor& placed = placement_.tensors[i];
    request.demands.push_back(
        {checkpoint().tensors[i].pieces, placed.slicing.get(), placed.stages});
  }
  const Plan plan = make_plan(request, job_.rank());
  const double planned_at = source_.timeline().add("plan", began_at);

  job_.enter("load", job_bytes_to_read(request));
  source_.mover().run(plan, *device_, [&] {
    Mover::Destination destination{allocate(*device_), held_};
    source_.timeline().add("allocate", planned_at);
    return destination;
  });
}

std::vector<Target> Loader::allocate(Device& device) {
  std::vector<Target> targets;
  std::vector<TensorType> types;
  targets.reserve(checkpoint().tensors.size());
  for (std::size_t i = 0; i < checkpoint().tensors.size(); ++i) {
    const TensorType type{placement_.tensors[i].dtype, placement_.shape(job_.rank(), i)};
    targets.push_back({i,
                       &checkpoint().tensors[i].name,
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
  return source_.report(device_->name(), placement_.bytes_placed(job_.rank()));
}

}  // namespace tpload
