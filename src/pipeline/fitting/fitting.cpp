#include "pipeline/fitting/fitting.h"

#include "core/errors.h"
#include "device/gpu_allocator.h"
#include "device/host_memory.h"
#include "job/gather.h"
#include "pipeline/fitting/wishes.h"

namespace tpload {
namespace {

/// Of the castable ones. The first to appear wins a draw.
std::optional<DType> commonest_dtype(const std::vector<Slot>& slots) {
  std::map<DType, int> counts;
  for (const Slot& slot : slots) counts[slot.dtype] += is_castable(slot.dtype) ? 1 : 0;
  const auto count = [&](const Slot& slot) { return counts[slot.dtype]; };
  const auto most = std::ranges::max_element(slots, {}, count);
  return most != slots.end() && count(*most) > 0 ? std::optional(most->dtype) : std::nullopt;
}

/// What is said of any name of a tensor holds for all of them.
void add_to(Declared& all, const Declared& more) {
  all.keep_fp32 |= more.keep_fp32;
  all.keep_fp32_strict |= more.keep_fp32_strict;
  if (!all.dtype) all.dtype = more.dtype;
  all.dtype_is_final |= more.dtype_is_final;
}

struct Declaration {
  std::size_t tensor = 0;
  Declared declared;

  auto fields() { return std::tie(tensor, declared); }
};

void require_as_placed(const Slot& slot, const Placement& placement, int rank, std::size_t tensor) {
  if (!placement.holds(rank, tensor) || slot.region ||
      slot.shape != placement.shape(rank, tensor)) {
    throw refusal(in_quotes(slot.name), " is not what the device map and the mesh give this rank; ",
                  "for a model that is already divided, pass no device map");
  }
  const std::vector<std::string>& names = placement.tensors[tensor].names_on_disk;
  if (placement.home(rank, tensor) == Home::disk() && std::ranges::count(names, slot.name) == 0) {
    throw refusal(in_quotes(slot.name), " would be offloaded as ", in_quotes(names.at(0)),
                  ", where accelerate cannot find it; build the class that the checkpoint's ",
                  "architecture describes, or map nothing to disk");
  }
}

}  // namespace

Fitting::Fitting(Mover& mover, const Checkpoint& checkpoint, const Recipient& recipient,
                 PlaceRequest& request)
    : checkpoint_(checkpoint),
      recipient_(recipient),
      names_(checkpoint, recipient.base_prefix),
      matching_(match_slots(mover, checkpoint, names_, recipient, request)),
      built_dtype_(commonest_dtype(recipient.slots)),
      fillings_(recipient.slots.size()) {
  if (built_dtype_ && request.dtypes.dtype == "auto")
    request.dtypes.dtype = info(*built_dtype_).name;
}

Declared Fitting::declared_by(const Slot& slot) const {
  const bool stands =
      is_castable(slot.dtype) && (slot.dtype_is_final || slot.dtype != built_dtype_);
  return {slot.keep_fp32, slot.keep_fp32_strict, stands ? std::optional(slot.dtype) : std::nullopt,
          slot.dtype_is_final};
}

Home Fitting::home_of(int gpu) {
  if (gpu < 0) return gpu == Slot::kOnDisk ? Home::disk() : Home::cpu();
  if (std::ranges::count(gpus_, gpu) == 0) gpus_.push_back(gpu);
  return Home::of_stage(static_cast<int>(std::ranges::find(gpus_, gpu) - gpus_.begin()));
}

Placement Fitting::place(Job& job, const DTypeSettings& dtypes, int own_gpu) {
  const DTypePolicy policy(checkpoint_, dtypes);
  const std::vector<Slot>& slots = recipient_.slots;
  gpus_ = {own_gpu};
  std::vector<Declared> declared(slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (const auto& content = matching_.contents[i])
      add_to(declared[content->leader], declared_by(slots[i]));
  }
  std::map<WishKey, std::size_t> slot_by_key;
  std::vector<Wish> wishes;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    const std::optional<Content>& content = matching_.contents[i];
    if (!content) continue;
    const DType dtype =
        slot.storage ? slot.dtype
                     : policy.of(checkpoint_.tensors[content->tensor], declared[content->leader]);
    fillings_[i] = {content->leader, dtype};
    if (content->leader != i) continue;
    WishKey key{home_of(slot.whereabouts().value_or(own_gpu)), content->tensor, dtype};
    while (!slot_by_key.emplace(key, i).second) ++key.copy;
    wishes.push_back({key, content->portions, slot.shape, content->padding, !slot.storage});
  }
  JobWishes all = gather_wishes(job, wishes);
  std::vector<std::size_t> placed(slots.size());
  for (const auto& [key, slot] : slot_by_key) {
    placed[slot] = all.placed.at(key);
    slot_of_[placed[slot]] = slot;
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (const auto& content = matching_.contents[i];
        content && slots[i].destination == Slot::kOnDisk)
      all.placement.tensors[placed[content->leader]].names_on_disk.push_back(slots[i].name);
  }
  return std::move(all.placement);
}

/// Members of a tie that are stored apart have homes of their own.
std::size_t Fitting::tensor_under_map(std::size_t slot) const {
  return names_.find(recipient_.slots[slot].name).value_or(matching_.contents[slot].value().tensor);
}

std::map<std::size_t, Declared> Fitting::declared_in_job(Job& job) const {
  std::vector<Declaration> own;
  for (std::size_t i = 0; i < recipient_.slots.size(); ++i) {
    const Declared declared = declared_by(recipient_.slots[i]);
    if (matching_.contents[i] && declared != Declared())
      own.push_back({tensor_under_map(i), declared});
  }
  std::map<std::size_t, Declared> all;
  for (const auto& [tensor, declared] : gather_items(job, own)) add_to(all[tensor], declared);
  return all;
}

void Fitting::accept(const Placement& placement, int rank) {
  for (std::size_t i = 0; i < recipient_.slots.size(); ++i) {
    if (!matching_.contents[i]) continue;
    const std::size_t tensor = tensor_under_map(i);
    require_as_placed(recipient_.slots[i], placement, rank, tensor);
    fillings_[i] = {slot_of_.emplace(tensor, i).first->second, placement.tensors[tensor].dtype};
  }
}

void Fitting::lend_memory(std::span<Target> targets) const {
  for (Target& target : targets) {
    const auto slot = slot_of_.find(target.tensor);
    if (slot != slot_of_.end() && recipient_.slots[slot->second].storage)
      target.memory = recipient_.slots[slot->second].memory();
  }
}

void Fitting::make_memory(std::span<Target* const> targets, int gpu,
                          GpuAllocator* allocator) const {
  std::vector<Target*> missing;
  std::vector<TensorType> types;
  for (Target* target : targets) {
    if (recipient_.slots[slot_of_.at(target->tensor)].storage) continue;
    missing.push_back(target);
    types.push_back({target->memory.view.dtype, target->memory.view.box.shape});
  }
  if (gpu >= 0 && allocator != nullptr && !types.empty()) allocator->expect(gpu, types);
  for (Target* target : missing) {
    Memory& memory = target->memory;
    memory.base = recipient_.allocate(slot_of_.at(target->tensor), memory.view.dtype, gpu);
    if (gpu < 0) prefer_huge_pages(memory.base, memory.view.bytes());
  }
}

std::vector<std::string> Fitting::warnings() const {
  constexpr std::size_t kMostNames = 16;
  std::vector<std::string> warnings;
  const auto warn = [&](const std::vector<std::string>& names, const std::string& fate) {
    if (!names.empty())
      warnings.push_back(cat(fate, ": ", printable(join(names, ", ", kMostNames))));
  };
  const std::unordered_set<std::string> missing(matching_.missing.begin(), matching_.missing.end());
  std::vector<std::string> hollow;
  for (const Slot& slot : recipient_.slots) {
    if (!slot.storage && missing.contains(slot.name)) hollow.push_back(slot.name);
  }
  warn(matching_.missing, cat("missing from the ", checkpoint_.noun(), ", and left alone"));
  warn(hollow, "still on the meta device, so the model cannot run until they have values");
  warn(matching_.unexpected, cat("unexpected in the ", checkpoint_.noun(), ", and not loaded"));
  return warnings;
}

}  // namespace tpload
