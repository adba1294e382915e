#pragma once

#include "checkpoint/assembly.h"
#include "pipeline/check/held_bands.h"
#include "pipeline/check/tensor_digests.h"
#include "pipeline/move/mover.h"

namespace tpload {

/// Compares each share of each tensor as its readers saw it, with the cast done again, and as it
/// lies in each holder's memory. What was read must also have the checkpoint's digests, if it
/// records any. What a rank reads for itself on the host is checked at once, while it is in the
/// cache; only what came from other ranks, or went to a GPU, is gone over a second time.
class LoadCheck final : private Observer {
 public:
  /// It watches the mover's reads from now on. The arguments outlive it.
  LoadCheck(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
            const std::optional<Disassembly>& disassembly);
  ~LoadCheck() override { mover_.set_observer(nullptr); }
  LoadCheck(const LoadCheck&) = delete;
  LoadCheck& operator=(const LoadCheck&) = delete;

  /// Collective; call it after the load.
  void conclude(std::span<const HeldTensor> held, std::vector<std::string>& warnings);

 private:
  const Slicing& slicing_of(std::size_t tensor) const {
    return *placement_.tensors[tensor].slicing;
  }
  const LogicalTensor& stored(std::size_t tensor) const {
    return checkpoint_.tensors[placement_.tensors[tensor].stored];
  }
  std::size_t slot(std::size_t tensor, const Share& share) const {
    return first_slot_[tensor] + (&share - slicing_of(tensor).shares.data());
  }

  void on_read(const Target& target, const Memory& read, bool is_placed) override;
  void on_receipt(const Target& target, const Box& box) override;
  void add_read(const Target& target, const Share& share, const Memory& part, bool is_placed);
  bool has_one_holder(std::size_t tensor, const Share& share) const;
  std::vector<HeldTensor> parts_not_seen(std::span<const HeldTensor> held) const;
  void add_as_stored(std::size_t tensor, const Memory& part);
  std::vector<bool> find_read_whole() const;
  void add_held(std::size_t tensor, const Memory& band);
  Digest digest_as_placed(std::size_t tensor, const Memory& part) const;
  void require_recorded_digests(const TensorDigests& digests,
                                std::vector<std::string>& warnings) const;
  int harmed_rank(const DigestMismatch& mismatch) const;
  void require_held_as_read(std::span<const HeldTensor> held) const;

  Mover& mover_;
  Job& job_;
  const Checkpoint& checkpoint_;
  const Placement& placement_;
  const std::optional<Disassembly>& disassembly_;
  const Checkpoint& in_files_;  ///< The checkpoint before any assembly.
  int tp_index_;
  std::vector<std::size_t> first_slot_;
  DigestSums as_read_;
  DigestSums as_held_;
  std::optional<TensorDigests> as_stored_;
  std::multimap<std::size_t, Box> received_;  ///< By tensor, in the coordinates of the rank's own.

  /// By tensor of the checkpoint: one of the placement's for which the job reads all of it.
  std::vector<std::optional<std::size_t>> read_whole_for_;
};

}  // namespace tpload
