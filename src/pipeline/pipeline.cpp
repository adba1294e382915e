#include "pipeline/pipeline.h"

#include <numeric>

#include "core/errors.h"
#include "pipeline/agreement.h"
#include "pipeline/check/load_check.h"
#include "pipeline/fitting/adapting.h"
#include "pipeline/fitting/model_layout.h"
#include "pipeline/hardware/free_memory.h"
#include "pipeline/live/guards.h"
#include "pipeline/move/offload.h"
#include "pipeline/settings.h"
#include "placement/fit.h"

namespace tpload {

Options following(const Recipient* recipient, Options options) {
  if (recipient == nullptr) return options;
  bool allocates = asks_for_map(options);
  bool some_on_host = false;
  for (const Slot& slot : recipient->slots) {
    const std::optional<int> gpu = slot.whereabouts();
    allocates |= !gpu;
    if (!gpu) continue;
    if (asks_for_map(options)) {
      throw refusal("a device map needs a module that was built on the meta device, and these ",
                    "tensors have their devices already; drop the device map and the budgets");
    }
    if (*gpu >= 0) {
      options.device = DeviceKind::cuda;
      options.gpu = gpu;
      return options;
    }
    some_on_host = true;
  }
  if (!allocates || (some_on_host && options.device == DeviceKind::automatic && !options.gpu))
    options.device = DeviceKind::cpu;
  return options;
}

namespace {

bool is_same_tensor(const Slot& a, const Slot& b) {
  return a.storage && a.storage == b.storage && a.outline() == b.outline();
}

/// Any other pass is one that each rank reads alone.
void require_exchangeable(const Placement& placement) {
  for (const Pass& pass : passes_of(placement)) {
    if (pass.home != Home::disk() && pass.home.stage == 0) continue;
    throw refusal("a rank's target lies on several GPUs, which a transfer cannot fill; start a ",
                  "rank for each");
  }
}

Opening in_layout_of(const Recipient* recipient, Job& job, const std::string& layout,
                     Opening opening) {
  if (recipient == nullptr || layout != "native" || opening.choose_layout) return opening;
  opening.choose_layout = [&job, recipient](const Checkpoint& stored) {
    return better_layout(job, stored, *recipient);
  };
  return opening;
}

}  // namespace

Pipeline::Pipeline(Job& job, const std::string& path, Options options, Opening opening,
                   const Recipient* recipient)
    : job_(job),
      options_(following(recipient, std::move(options))),
      arrangement_(std::make_shared<Arrangement>()),
      opened_(job, path, options_,
              in_layout_of(recipient, job, options_.layout, std::move(opening))) {
  arrange(recipient);
}

Pipeline::Pipeline(Job& job, const Offer& offer, Options options, Opening opening,
                   const Recipient& recipient, const std::shared_ptr<Arrangement>& kept)
    : job_(job),
      options_(std::move(options)),
      arrangement_(kept ? kept : std::make_shared<Arrangement>()),
      opened_(job, offer, arrangement_->inventory, options_,
              in_layout_of(&recipient, job, options_.layout, std::move(opening))),
      source_owner_(offer.owner) {
  require_apart(offer, recipient.slots);
  if (kept) {
    recipient_ = recipient;
  } else {
    require_true_replicas(opened_.mover, offer);
    arrange(&recipient);
    require_exchangeable(placement_);
    require_holders(checkpoint(), placement_);
  }
  is_reusable_ = std::ranges::equal(recipient_.slots, recipient.slots, is_same_tensor);
}

std::shared_ptr<Arrangement> Pipeline::take_if_reusable() {
  recipient_ = {};  // It would keep the caller's tensors alive.
  return is_reusable_ ? arrangement_ : nullptr;
}

void Pipeline::arrange(const Recipient* recipient) {
  const double began_at = now();
  request_ = place_request(opened_.storage, options_);
  if (recipient != nullptr) {
    // The model itself says what it lacks, which its architecture can only guess.
    if (recipient->adapt)
      std::erase(opened_.journal.warnings, missing_tensors_warning(checkpoint()));
    recipient_ = *recipient;
    disassembly_ = adapt(job_, opened_.checkpoint, recipient_);
    fitting_.emplace(opened_.mover, checkpoint(), recipient_, request_);
  }
  if (fitting_ && !asks_for_map(options_)) {
    placement_ = fitting_->place(job_, request_.dtypes, own_gpu());
  } else {
    if (fitting_) request_.declared = fitting_->declared_in_job(job_);
    placement_ = place(checkpoint(), request_, job_.size(),
                       [&](const Mesh& mesh) { return budgets_to_fill(mesh); });
    if (fitting_) fitting_->accept(placement_, job_.rank());
  }
  std::ranges::copy(placement_.warnings, std::back_inserter(opened_.journal.warnings));
  require_same_inputs(job_, checkpoint(), placement_);
  opened_.journal.timeline.add("plan", began_at);
}

/// -1 for a stage in host memory.
int Pipeline::gpu_of(int stage) const {
  if (fitting_ && placement_.follows_caller) return fitting_->gpu_of(stage);
  const bool holds_several = request_.map.one_process && request_.map.stages_named() > 1;
  return holds_several && opened_.hardware.runtime != nullptr ? stage : own_gpu();
}

DeviceMap Pipeline::device_map() const {
  DeviceMap map = placement_.device_map;
  for (auto& [module, device] : map) {
    const int* stage = std::get_if<int>(&device);
    if (stage == nullptr || job_.size() > 1) continue;
    const int gpu = gpu_of(*stage);
    device = gpu < 0 ? MapDevice("cpu") : MapDevice(gpu);
  }
  return map;
}

/// As in accelerate, a lone process spreads over all the GPUs that it sees.
Budgets Pipeline::budgets_to_fill(const Mesh& mesh) {
  const MapRequest& map = request_.map;
  GpuRuntime* runtime = opened_.hardware.runtime;
  int stages = 1;
  if (map.one_process && (runtime == nullptr || !options_.gpu))
    stages = runtime == nullptr ? 0 : runtime->device_count();
  std::vector gpus(stages, own_gpu());
  if (stages > 1) std::iota(gpus.begin(), gpus.end(), 0);
  Budgets budgets = free_memory(job_, opened_.hardware, mesh, gpus, FreeMemory::assured);
  for (auto& [home, bytes] : budgets) bytes = std::max<int64_t>(bytes - options_.staging, 0);
  budgets = without_reserve(std::move(budgets), map.reserve);
  // And it leaves a tenth of a single GPU for running the model.
  if (map.one_process && stages == 1 && map.strategy != MapRequest::Strategy::sequential)
    budgets[Home()] -= budgets[Home()] / 10;
  return budgets;
}

/// The GPU of each stage that this rank holds, up to the last one in use.
std::vector<int> Pipeline::gpus_in_use() const {
  if (fitting_ && placement_.follows_caller) return fitting_->gpus();
  std::vector<int> gpus{gpu_of(0)};
  if (!request_.map.one_process) return gpus;
  for (const auto& [home, bytes] : placement_.usage) {
    while (std::ssize(gpus) <= home.stage) gpus.push_back(gpu_of(static_cast<int>(gpus.size())));
  }
  GpuRuntime* runtime = opened_.hardware.runtime;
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

void Pipeline::require_room() {
  const std::vector<int> gpus = gpus_in_use();
  if (request_.map.budgets || placement_.usage.empty()) return;
  PlaceRequest measured = request_;
  measured.map.budgets = without_reserve(
      free_memory(job_, opened_.hardware, placement_.mesh, gpus, FreeMemory::at_most),
      request_.map.reserve);
  require_fit(checkpoint(), placement_, measured);
}

void Pipeline::run() {
  std::optional<LoadCheck> check;
  if (options_.verify) check.emplace(opened_.mover, checkpoint(), placement_, disassembly_);
  move();
  if (!check) return;
  const double moved_at = now();
  check->conclude(held(), opened_.journal.warnings);
  opened_.journal.timeline.add("verify", moved_at);
}

void Pipeline::move() {
  const double began_at = now();
  require_room();
  Mover& mover = opened_.mover;
  OffloadFolder offload(request_.map.offload_dir, mover, checkpoint(), placement_);
  const std::vector<Pass> passes = passes_of(placement_);
  std::vector<PlanRequest> requests;
  int64_t bytes_to_read = 0;
  for (const Pass& pass : passes) {
    requests.push_back(mover.request_for(pass, checkpoint(), placement_));
    bytes_to_read += job_bytes_to_read(requests.back());
  }
  opened_.journal.timeline.add("plan", began_at);

  if (checkpoint().is_live && bytes_to_read > 0) {
    // The first shows that no rank has refused; the second, that all know what is to follow.
    job_.barrier();
    job_.set_aftermath(kTargetsWritten);
    job_.barrier();
  }
  job_.enter("load", bytes_to_read);
  for (std::size_t i = 0; i < passes.size(); ++i) {
    if (passes[i].home != Home::disk()) run_pass(i, passes[i], requests[i]);
  }
  offload.fill();
  if (passes.size() > 1) std::ranges::sort(*held_, {}, &HeldTensor::index);
}

void Pipeline::run_pass(std::size_t number, const Pass& pass, const PlanRequest& request) {
  const double began_at = now();
  const int gpu = pass.home.is_stage() ? gpu_of(pass.home.stage) : -1;
  std::unique_ptr<Device>& device = devices_[gpu];
  if (!device) device = opened_.mover.open_device(gpu);
  std::deque<Plan>& plans = arrangement_->plans;
  if (!checkpoint().is_live) plans.clear();
  const Plan& plan =
      number < plans.size() ? plans[number] : plans.emplace_back(make_plan(request, job_.rank()));
  Mover::Destination destination{{},
                                 std::tuple(held_, recipient_.owner, source_owner_),
                                 [&](std::span<Target> targets) { allocate(gpu, pass, targets); }};
  destination.targets.reserve(pass.slots.size());
  for (const Pass::Slot& slot : pass.slots) {
    const PlacedTensor& placed = placement_.tensors[slot.tensor];
    destination.targets.push_back({slot.tensor,
                                   &checkpoint().tensors[placed.stored].name,
                                   {nullptr, placement_.view(job_.rank(), slot.tensor)},
                                   !options_.allow_overflow,
                                   !request.exchange && job_.size() > 1});
  }
  if (fitting_) fitting_->lend_memory(destination.targets);
  opened_.journal.timeline.add("plan", began_at);
  opened_.mover.run(plan, *device, gpu, std::move(destination));
}

/// A recipient makes its own tensors, and the device makes the others.
void Pipeline::allocate(int gpu, const Pass& pass, std::span<Target> targets) {
  const double began_at = now();
  Device& device = *devices_.at(gpu);
  std::vector<Target*> own;
  std::vector<Target*> recipients;
  std::vector<TensorType> types;
  types.reserve(targets.size());
  for (Target& target : targets) {
    const auto home = placement_.home(job_.rank(), target.tensor);
    if (!home || home->tier != pass.home.tier) continue;
    if (fitting_ && fitting_->has_slot(target.tensor)) {
      recipients.push_back(&target);
    } else {
      own.push_back(&target);
      types.push_back({target.memory.view.dtype, target.memory.view.box.shape});
    }
  }
  held_->reserve(held_->size() + own.size() + recipients.size());
  if (fitting_) fitting_->make_memory(recipients, gpu, opened_.hardware.caller.allocator);
  for (const Target* target : recipients)
    held_->push_back({target->tensor, target->memory, {}, gpu, &device});
  std::vector<Allocation> allocations =
      own.empty() ? std::vector<Allocation>() : device.allocate(types);
  for (std::size_t i = 0; i < own.size(); ++i) {
    own[i]->memory.base = allocations[i].data;
    held_->push_back(
        {own[i]->tensor, own[i]->memory, std::move(allocations[i].owner), gpu, &device});
  }
  opened_.journal.timeline.add("allocate", began_at);
}

Report Pipeline::report() {
  if (fitting_)
    std::ranges::move(fitting_->warnings(), std::back_inserter(opened_.journal.warnings));
  std::vector<std::string> names;
  for (const auto& [gpu, device] : devices_) {
    if (gpu >= 0 && (!placement_.follows_caller || gpu == own_gpu()))
      names.push_back(device->name());
  }
  const auto on_host = [](const HeldTensor& held) { return held.gpu < 0; };
  if (names.empty() || (!placement_.follows_caller && std::ranges::any_of(held(), on_host)))
    names.emplace_back("cpu");
  return make_report(opened_.mover, opened_.journal, join(names, ","),
                     placement_.bytes_placed(job_.rank()));
}

}  // namespace tpload
