#include "load/loader.h"

#include <numeric>

#include "core/errors.h"
#include "load/agreement.h"
#include "load/free_memory.h"
#include "load/offload.h"
#include "placement/fit.h"

namespace tpload {

Loader::Loader(Job& job, const std::string& path, const Options& options,
               const LayoutChoice& choose_layout, const Caller& caller)
    : job_(job), options_(options), source_(job, path, options, choose_layout, caller) {
  const double began_at = now();
  request_ = read_map_request(source_.storage(), options);
  const Mesh mesh = choose_mesh(options, job.size(), request_);
  if (request_.fills_budgets() && !request_.budgets) budget_from_free_memory(mesh);
  placement_ = place(checkpoint(), mesh, options, request_);
  for (const std::string& warning : placement_.warnings) source_.warn(warning);
  require_same_inputs(job, checkpoint(), placement_);
  source_.timeline().add("plan", began_at);
}

int Loader::gpu_of(int stage) const {
  const Hardware& hardware = source_.hardware();
  const bool holds_several = request_.one_process && request_.stages_named() > 1;
  return holds_several && hardware.runtime != nullptr ? stage : hardware.gpu;
}

/// As in accelerate, a lone process spreads over all the GPUs that it sees.
void Loader::budget_from_free_memory(const Mesh& mesh) {
  GpuRuntime* runtime = source_.hardware().runtime;
  int stages = 1;
  if (request_.one_process && (runtime == nullptr || !options_.gpu)) {
    stages = runtime == nullptr ? 0 : runtime->device_count();
  }
  std::vector gpus(stages, source_.hardware().gpu);
  if (stages > 1) std::iota(gpus.begin(), gpus.end(), 0);
  Budgets& budgets =
      request_.budgets.emplace(free_memory(source_, mesh, gpus, FreeMemory::assured));
  // And it leaves a tenth of a single GPU for running the model.
  if (request_.one_process && stages == 1 &&
      request_.strategy != MapRequest::Strategy::sequential) {
    budgets[Home()] -= budgets[Home()] / 10;
  }
}

/// The GPU of each stage that this rank holds, up to the last one in use.
std::vector<int> Loader::gpus_in_use() const {
  std::vector<int> gpus{gpu_of(0)};
  if (!request_.one_process) return gpus;
  for (const auto& [home, bytes] : placement_.usage) {
    while (std::ssize(gpus) <= home.stage) gpus.push_back(gpu_of(static_cast<int>(gpus.size())));
  }
  GpuRuntime* runtime = source_.hardware().runtime;
  if (runtime == nullptr) return gpus;
  if (options_.gpu && *options_.gpu != gpus.front()) {
    throw refusal("--gpu chooses one GPU, but this process holds several stages; choose their ",
                  "GPUs with CUDA_VISIBLE_DEVICES");
  }
  if (gpus.back() >= runtime->device_count()) {
    throw refusal("stage ", gpus.back(), " needs GPU ", gpus.back(), ", but this process sees ",
                  counted(runtime->device_count(), "GPU"), "; change --max-memory or the map");
  }
  return gpus;
}

void Loader::require_room() {
  const std::vector<int> gpus = gpus_in_use();
  if (request_.budgets) return;
  MapRequest measured = request_;
  measured.budgets = free_memory(source_, placement_.mesh, gpus, FreeMemory::at_most);
  require_fit(checkpoint(), placement_, options_, measured);
}

std::vector<std::size_t> Loader::tensors_on_disk() const {
  std::vector<std::size_t> tensors;
  for (std::size_t i = 0; i < placement_.tensors.size(); ++i) {
    if (placement_.home(job_.rank(), i) == Home::disk()) tensors.push_back(i);
  }
  return tensors;
}

std::string Loader::offload_folder() const {
  if (tensors_on_disk().empty()) return "";
  if (job_.size() == 1) return options_.offload_dir;
  return path_join(options_.offload_dir, cat("rank-", job_.rank()));
}

void Loader::load() {
  const double began_at = now();
  require_room();
  std::optional<OffloadFolder> offload;
  if (std::string folder = offload_folder(); !folder.empty()) {
    offload.emplace(std::move(folder), source_, placement_, tensors_on_disk());
  }
  const std::vector<Pass> passes = passes_of(placement_);
  std::vector<PlanRequest> requests;
  int64_t bytes_to_read = 0;
  for (const Pass& pass : passes) {
    const bool on_host = !pass.home.is_stage() || source_.hardware().runtime == nullptr;
    requests.push_back(pass.request(source_.mover().blank_request(placement_.mesh, on_host),
                                    checkpoint(), placement_));
    source_.mover().weigh_exchange(requests.back());
    bytes_to_read += job_bytes_to_read(requests.back());
  }
  source_.timeline().add("plan", began_at);

  job_.enter("load", bytes_to_read);
  for (std::size_t i = 0; i < passes.size(); ++i) {
    if (passes[i].home != Home::disk()) run_pass(passes[i], requests[i]);
  }
  if (offload) offload->fill();
  if (passes.size() > 1) std::ranges::sort(*held_, {}, &HeldTensor::index);
}

void Loader::run_pass(const Pass& pass, const PlanRequest& request) {
  const double began_at = now();
  const int gpu = pass.home.is_stage() ? gpu_of(pass.home.stage) : -1;
  std::unique_ptr<Device>& device = devices_[gpu];
  if (!device) device = source_.open_device(gpu);
  const Plan plan = make_plan(request, job_.rank());
  Mover::Destination destination{
      targets_of(pass, !request.exchange && job_.size() > 1), held_,
      [&](std::span<Target> targets) { allocate(pass, *device, targets); }};
  source_.timeline().add("plan", began_at);
  source_.mover().run(plan, *device, std::move(destination));
}

std::vector<Target> Loader::targets_of(const Pass& pass, bool is_reread) const {
  std::vector<Target> targets;
  targets.reserve(pass.slots.size());
  for (const Pass::Slot& slot : pass.slots) {
    const View view = View::dense(Box::whole(placement_.shape(job_.rank(), slot.tensor)),
                                  placement_.tensors[slot.tensor].dtype);
    targets.push_back({slot.tensor,
                       &checkpoint().tensors[slot.tensor].name,
                       {nullptr, view},
                       !options_.allow_overflow,
                       is_reread});
  }
  return targets;
}

void Loader::allocate(const Pass& pass, Device& device, std::span<Target> targets) {
  const double began_at = now();
  std::vector<Target*> own;
  std::vector<TensorType> types;
  types.reserve(targets.size());
  for (Target& target : targets) {
    const auto home = placement_.home(job_.rank(), target.tensor);
    if (!home || home->tier != pass.home.tier) continue;
    own.push_back(&target);
    types.push_back({target.memory.view.dtype, target.memory.view.box.shape});
  }
  std::vector<Allocation> allocations = device.allocate(types);
  held_->reserve(held_->size() + own.size());
  for (std::size_t i = 0; i < own.size(); ++i) {
    own[i]->memory.base = allocations[i].data;
    held_->push_back({own[i]->tensor, types[i], std::move(allocations[i]), &device});
  }
  source_.timeline().add("allocate", began_at);
}

Report Loader::report() {
  std::vector<std::string> names;
  for (const auto& [gpu, device] : devices_) {
    if (gpu >= 0) names.push_back(device->name());
  }
  const auto on_host = [](const HeldTensor& held) { return held.device->is_host(); };
  if (names.empty() || std::ranges::any_of(held(), on_host)) names.emplace_back("cpu");
  return source_.report(join(names, ","), placement_.bytes_placed(job_.rank()));
}

}  // namespace tpload
