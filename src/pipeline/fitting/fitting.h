#pragma once

#include <unordered_map>

#include "pipeline/fitting/matching.h"

namespace tpload {

/// Ties a caller's tensors to a placement's: one that is made from them, or a device map's.
class Fitting {
 public:
  /// Collective. Refuses tensors that do not match the checkpoint. Unless `request` names a dtype,
  /// it gets the one that most of the model was built in. The other arguments outlive this.
  Fitting(Mover& mover, const Checkpoint& checkpoint, const Recipient& recipient,
          PlaceRequest& request);

  /// Collective. Each tensor wants its own box, where it lies; new ones go to `own_gpu`.
  Placement place(Job& job, const DTypeSettings& dtypes, int own_gpu);

  /// Collective. For a map's placement, which every rank must make alike.
  std::map<std::size_t, Declared> declared_in_job(Job& job) const;

  /// Refuses a map's placement unless it gives this rank its tensors as they are.
  void accept(const Placement& placement, int rank);

  /// Of a stage of `place`'s result. A rank that lacks the stage has nothing to put there.
  int gpu_of(int stage) const { return gpus_[stage < std::ssize(gpus_) ? stage : 0]; }

  /// Of all its stages on this rank.
  const std::vector<int>& gpus() const { return gpus_; }

  bool has_slot(std::size_t placed) const { return slot_of_.contains(placed); }

  // A target's `tensor` is an index into the placement's.

  /// Points the targets of tensors that exist at them.
  void lend_memory(std::span<Target> targets) const;

  /// Has the recipient make the others. Each target has a slot.
  void make_memory(std::span<Target* const> targets, int gpu, GpuAllocator* allocator) const;

  const Matching& matching() const { return matching_; }

  /// By slot: the slot through which it is filled, which for a tied one may be an earlier one, and
  /// its dtype. Empty for one that is left alone.
  using Fillings = std::vector<std::optional<std::pair<std::size_t, DType>>>;
  const Fillings& fillings() const { return fillings_; }

  std::vector<std::string> warnings() const;

 private:
  Declared declared_by(const Slot& slot) const;
  std::size_t tensor_under_map(std::size_t slot) const;
  Home home_of(int gpu);

  const Checkpoint& checkpoint_;
  const Recipient& recipient_;
  StoredNames names_;
  Matching matching_;
  std::optional<DType> built_dtype_;
  std::vector<int> gpus_;                                 ///< By stage.
  std::unordered_map<std::size_t, std::size_t> slot_of_;  ///< By tensor of the placement.
  Fillings fillings_;
};

}  // namespace tpload
