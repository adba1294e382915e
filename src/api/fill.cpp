#include "api/fill.h"

#include "api/model_layout.h"
#include "api/wishes.h"
#include "core/errors.h"
#include "placement/dtype_policy.h"

namespace tpload {
namespace {

constexpr int kHostDevice = 0;
constexpr int kOwnGpu = 1;

/// Tensors that exist decide where a rank works; the options, only for those still to be made.
void follow_devices(const std::vector<Slot>& slots, Options& options) {
  bool allocates = false;
  for (const Slot& slot : slots) {
    allocates |= !slot.storage;
    if (!slot.storage || slot.storage->gpu < 0) continue;
    options.device = DeviceKind::cuda;
    options.gpu = slot.storage->gpu;
    return;
  }
  const bool some_on_host =
      std::ranges::any_of(slots, [](const Slot& slot) { return slot.storage.has_value(); });
  if (!allocates || (some_on_host && options.device == DeviceKind::automatic && !options.gpu))
    options.device = DeviceKind::cpu;
}

class Filler {
 public:
  Filler(Source& source, FillRequest& request)
      : source_(source),
        request_(request),
        slots_(request.recipient.slots),
        matching_(match_slots(source, request.recipient)),
        gpus_{-1, source.hardware().gpu} {}

  Filled run() {
    const double began_at = now();
    allocate_missing_storage();
    const double allocated_at = source_.timeline().add("allocate", began_at);
    JobWishes wishes = gather_wishes(source_.job(), own_wishes());
    source_.timeline().add("plan", allocated_at);
    const int devices = wishes.slicings.empty() ? 0 : wishes.slicings.rbegin()->first.device + 1;
    for (int device = 0; device < devices; ++device) fill_device(device, wishes);
    return result();
  }

 private:
  /// Visits the slots through which something is loaded.
  template <class Visit>
  void for_each_leader(const Visit& visit) {
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      const std::optional<Content>& content = matching_.contents[slot];
      if (content && content->leader == slot) visit(slot, *content);
    }
  }

  void allocate_missing_storage() {
    if (!request_.allocate) return;
    const DTypePolicy policy(source_.checkpoint(), source_.options());
    std::vector<std::size_t> missing;
    std::vector<TensorType> types;
    for_each_leader([&](std::size_t index, const Content& content) {
      Slot& slot = slots_[index];
      if (slot.storage) return;
      const DType chosen = policy.of(source_.checkpoint().tensors[content.tensor]);
      if (chosen != policy.model_dtype()) slot.dtype = chosen;
      missing.push_back(index);
      types.push_back({slot.dtype, slot.shape});
    });
    const int gpu = gpus_[kOwnGpu];
    if (gpu >= 0 && request_.caller.allocator != nullptr)
      request_.caller.allocator->expect(gpu, types);
    for (const std::size_t index : missing) {
      Slot& slot = slots_[index];
      const Dims strides = View::dense(Box::whole(slot.shape), DType::uint8).strides;
      slot.storage = {request_.allocate(index, slot.dtype, gpu), strides, gpu};
    }
  }

  int device_number(int gpu) {
    if (std::ranges::find(gpus_, gpu) == gpus_.end()) gpus_.push_back(gpu);
    return static_cast<int>(std::ranges::find(gpus_, gpu) - gpus_.begin());
  }

  std::vector<Wish> own_wishes() {
    std::vector<Wish> wishes;
    for_each_leader([&](std::size_t index, const Content& content) {
      const Slot& slot = slots_[index];
      WishKey key{device_number(slot.storage.value().gpu), content.tensor, slot.dtype};
      while (!slot_of_.emplace(key, index).second) ++key.copy;
      wishes.push_back({key, content.portions});
      bytes_placed_ += slot.shape.product() * width(slot.dtype);
    });
    return wishes;
  }

  /// Ranks exchange through host memory or their own GPUs; any other GPU is filled alone.
  void fill_device(int number, JobWishes& wishes) {
    static constexpr int kOnlyStage = 0;
    Job& job = source_.job();
    PlanRequest request = source_.mover().blank_request(wishes.mesh, number == kHostDevice);
    request.exchange &= number <= kOwnGpu;
    Mover::Destination destination{{}, request_.owner};
    for (auto& [key, slicing] : wishes.slicings) {
      if (key.device != number) continue;
      const LogicalTensor& tensor = source_.checkpoint().tensors[key.tensor];
      Memory memory{.view = {.dtype = key.dtype}};
      if (const auto own = slot_of_.find(key); own != slot_of_.end()) {
        memory = slots_[own->second].memory();
        slicing.padding[wishes.mesh.tp_index_of(job.rank())] =
            matching_.contents[own->second].value().padding;
      }
      request.demands.push_back({tensor.pieces, &slicing, {&kOnlyStage, 1}});
      destination.targets.push_back(
          {key.tensor, &tensor.name, memory, !source_.options().allow_overflow});
    }
    if (request.demands.empty() || number >= std::ssize(gpus_)) return;
    source_.mover().weigh_exchange(request);
    job.enter("load", bytes_to_read_ += job_bytes_to_read(request));
    const std::unique_ptr<Device> device = source_.open_device(gpus_[number]);
    if (number <= kOwnGpu) device_name_ = device->name();
    source_.mover().run(make_plan(request, job.rank()), *device, std::move(destination));
  }

  Filled result() {
    const auto warn = [&](const std::vector<std::string>& names, const char* fate) {
      if (!names.empty()) source_.warn(cat(fate, ": ", printable(join(names))));
    };
    warn(matching_.missing, "missing from the checkpoint, and left alone");
    warn(matching_.unexpected, "unexpected in the checkpoint, and not loaded");
    Filled filled{source_.report(device_name_, bytes_placed_),
                  {},
                  std::move(matching_.missing),
                  std::move(matching_.unexpected)};
    for (const std::optional<Content>& content : matching_.contents)
      filled.leaders.push_back(content ? std::optional(content->leader) : std::nullopt);
    return filled;
  }

  Source& source_;
  FillRequest& request_;
  std::vector<Slot>& slots_;
  Matching matching_;
  std::vector<int> gpus_;  ///< By WishKey::device.
  std::map<WishKey, std::size_t> slot_of_;
  std::string device_name_ = "cpu";
  int64_t bytes_to_read_ = 0;
  int64_t bytes_placed_ = 0;
};

}  // namespace

Filled fill(Job& job, const std::string& path, Options options, FillRequest request) {
  if (options.verify) {
    throw refusal("load_into cannot verify; use load, or run `tpload verify` on the checkpoint");
  }
  if (!options.device_map.empty() || !options.max_memory.empty()) {
    throw refusal("these tensors have their devices already; drop the device map and the budgets");
  }
  follow_devices(request.recipient.slots, options);
  Source source(job, path, options, layout_of_model(job, options, request.recipient),
                request.caller);
  return Filler(source, request).run();
}

}  // namespace tpload
