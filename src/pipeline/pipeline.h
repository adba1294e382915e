#pragma once

#include "checkpoint/assembly.h"
#include "pipeline/check/held_bands.h"
#include "pipeline/fitting/fitting.h"
#include "pipeline/opened.h"

namespace tpload {

/// What a load works out before it moves anything. A transfer keeps it for the next one.
struct Arrangement {
  std::optional<Inventory> inventory;  ///< Of a transfer.
  PlaceRequest request;
  Recipient recipient;  ///< The caller's, as adapted to the checkpoint.
  std::optional<Disassembly> disassembly;
  std::optional<Fitting> fitting;
  Placement placement;
  std::deque<Plan> plans;  ///< Of a transfer, by pass.
};

/// Tensors that exist decide where a rank works; the options, only for those still to be made.
Options following(const Recipient* recipient, Options options);

/// One rank's part of a load, whichever door asked for it: agree, open, place, check room, move,
/// check, report. The constructor, `run` and `report` are collective, inside `Job::run`.
class Pipeline {
 public:
  /// Takes the steps up to the placement. If there is a `recipient`, its tensors are the ones that
  /// are filled.
  Pipeline(Job& job, const std::string& path, Options options, Opening opening = {},
           const Recipient* recipient = nullptr);

  /// The same from the ranks' offers, under options that they have settled. `kept` is null on all
  /// ranks, or on all what `take_if_reusable` gave for the same tensors, wherever they now lie.
  Pipeline(Job& job, const Offer& offer, Options options, Opening opening,
           const Recipient& recipient, const std::shared_ptr<Arrangement>& kept);

  /// The last call. Null if the recipient has work to do each time: tensors to make or to convert.
  std::shared_ptr<Arrangement> take_if_reusable();

  /// The last call of a load from files. It saves copying a record for each tensor.
  void hand_over(Checkpoint& checkpoint, Placement& placement) {
    checkpoint = std::move(opened_.checkpoint);
    placement = std::move(placement_);
  }

  /// Refuses what cannot fit, brings in this rank's tensors, and checks them if that was asked for.
  void run();

  /// Makes `run` check them even if it was not.
  void insist_on_check() { options_.verify = true; }
  bool checks() const { return options_.verify; }

  Report report();

  const Checkpoint& checkpoint() const { return opened_.checkpoint; }
  const Placement& placement() const { return placement_; }
  int own_gpu() const { return opened_.hardware.gpu; }

  /// Requires a recipient.
  const Fitting& fitting() const { return fitting_.value(); }

  /// In the placement's order. Those on disk are not among them.
  const std::vector<HeldTensor>& held() const { return *held_; }

  /// As accelerate takes it: in a lone process, a number is a GPU.
  DeviceMap device_map() const;

 private:
  void arrange(const Recipient* recipient);
  Budgets budgets_to_fill(const Mesh& mesh);
  int gpu_of(int stage) const;
  std::vector<int> gpus_in_use() const;
  void require_room();
  void move();
  void run_pass(std::size_t number, const Pass& pass, const PlanRequest& request);
  void allocate(int gpu, const Pass& pass, std::span<Target> targets);

  Job& job_;
  Options options_;
  std::shared_ptr<Arrangement> arrangement_;
  Opened opened_;
  PlaceRequest& request_ = arrangement_->request;
  Recipient& recipient_ = arrangement_->recipient;
  std::optional<Disassembly>& disassembly_ = arrangement_->disassembly;
  std::optional<Fitting>& fitting_ = arrangement_->fitting;
  Placement& placement_ = arrangement_->placement;
  std::any source_owner_;
  bool is_reusable_ = false;
  std::map<int, std::unique_ptr<Device>> devices_;  ///< By GPU; the host is -1.
  /// Shared, so that a failed pass can keep what a device may still write to.
  std::shared_ptr<std::vector<HeldTensor>> held_ = std::make_shared<std::vector<HeldTensor>>();
};

}  // namespace tpload
