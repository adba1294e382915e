#include "verify/checked_load.h"

#include "core/errors.h"
#include "device/copy.h"
#include "verify/held_bands.h"
#include "verify/tensor_digests.h"

namespace tpload {
namespace {

/// Numbers the shares of all tensors: each tensor's first, and then their count.
std::vector<std::size_t> first_slots(const Placement& placement) {
  std::vector<std::size_t> first{0};
  for (const PlacedTensor& placed : placement.tensors)
    first.push_back(first.back() + placed.slicing->shares.size());
  return first;
}

/// Digests each share of each tensor twice: as its readers saw it, with the cast done again, and as
/// it lies in each holder's memory in the end.
class LoadCheck {
 public:
  explicit LoadCheck(Loader& loader)
      : loader_(loader),
        job_(loader.source().job()),
        checkpoint_(loader.checkpoint()),
        placement_(loader.placement()),
        tp_index_(placement_.mesh.tp_index_of(job_.rank())),
        first_slot_(first_slots(placement_)),
        as_read_(first_slot_.back()),
        as_held_(first_slot_.back()) {
    if (!checkpoint_.recorded_digests.empty()) stored_.emplace(checkpoint_);
    loader.source().mover().observe_reads(
        [this](const Target& target, int, const Memory& read) { add_read(target, read); });
  }
  ~LoadCheck() { loader_.source().mover().observe_reads(nullptr); }
  LoadCheck(const LoadCheck&) = delete;
  LoadCheck& operator=(const LoadCheck&) = delete;

  /// Collective; call it after the load.
  void conclude() {
    job_.enter("verify");
    if (stored_) require_recorded_digests();
    for_each_held_band(job_, loader_.source().mover().pool(), loader_.held(),
                       loader_.source().options().staging, "verifying",
                       [this](std::size_t held, const Memory& band) { add_held(held, band); });
    require_held_as_read();
    job_.barrier();
  }

 private:
  const Slicing& slicing_of(std::size_t tensor) const {
    return *placement_.tensors[tensor].slicing;
  }

  std::size_t slot(std::size_t tensor, const Share& share) const {
    return first_slot_[tensor] + (&share - slicing_of(tensor).shares.data());
  }

  void add_read(const Target& target, const Memory& read) {
    const std::size_t tensor = target.tensor;
    for (const Share& share : slicing_of(tensor).near(read.view.box)) {
      const auto box = intersect(share.box, read.view.box);
      if (!box || (target.is_reread && first_holder(placement_, tensor, share) != job_.rank()))
        continue;
      const Memory part = read.narrowed(*box);
      if (stored_) stored_->add(tensor, part);
      as_read_.add(slot(tensor, share), digest_as_placed(tensor, part), *box);
    }
  }

  void add_held(std::size_t held, const Memory& band) {
    const std::size_t tensor = loader_.held()[held].index;
    const Slicing& slicing = slicing_of(tensor);
    for_each_share_in(slicing, tp_index_, band, [&](const Share& share, const Memory& part) {
      as_held_.add(slot(tensor, share), digest_as_placed(tensor, part), part.view.box);
    });
    const auto& padding = slicing.padding[tp_index_];
    const auto zeros = padding ? intersect(*padding, band.view.box) : std::nullopt;
    if (zeros && digest_box(band.narrowed(*zeros), slicing.shapes[tp_index_]) != 0) {
      throw failure("the padding of tensor ", in_quotes(checkpoint_.tensors[tensor].name),
                    " is not zero in the memory of rank ", job_.rank(), kFaultyMemory);
    }
  }

  Digest digest_as_placed(std::size_t tensor, const Memory& part) const {
    const LogicalTensor& stored = checkpoint_.tensors[tensor];
    const DType dtype = placement_.tensors[tensor].dtype;
    if (part.view.dtype == dtype) return digest_box(part, stored.shape);
    std::array<std::byte, 16 * kKiB> buffer;
    Digest sum = 0;
    for_each_window(View::dense(part.view.box, dtype), std::ssize(buffer), [&](const View& window) {
      const Memory cast{buffer.data(), View::dense(window.box, dtype)};
      copy_elements(part.narrowed(window.box), cast);
      sum += digest_box(cast, stored.shape);
    });
    return sum;
  }

  void require_recorded_digests() {
    const DigestCheck check = stored_->check(job_);
    if (!check.warning.empty()) loader_.source().warn(check.warning);
    if (check.mismatches.empty()) return;
    const DigestMismatch& first = check.mismatches.front();
    throw failure(describe(checkpoint_, first), " as read for ", job_.describe(harmed_rank(first)),
                  damage_advice(check.mismatches.size()));
  }

  /// One that holds something from a file that is to blame.
  int harmed_rank(const DigestMismatch& mismatch) const {
    for (const Share& share : slicing_of(mismatch.tensor).shares) {
      const auto files = files_holding(checkpoint_.tensors[mismatch.tensor], share.box);
      if (job_.size() > 1 && std::ranges::find_first_of(files, mismatch.files) != files.end())
        return first_holder(placement_, mismatch.tensor, share);
    }
    return 0;
  }

  void require_held_as_read() const {
    const std::vector<DigestSum> as_read = as_read_.of_job(job_);
    const std::vector<DigestSum> as_held = as_held_.of_this_rank();
    for (const HeldTensor& held : loader_.held()) {
      const LogicalTensor& tensor = checkpoint_.tensors[held.index];
      for (const Share& share : slicing_of(held.index).shares) {
        if (share.holder(tp_index_) == nullptr) continue;
        const DigestSum& read = as_read[slot(held.index, share)];
        const DigestSum& found = as_held[slot(held.index, share)];
        if (found.digest * read.times(share.box.elements()) == read.digest) continue;
        throw failure("tensor ", in_quotes(tensor.name), " in the memory of rank ", job_.rank(),
                      " is not what was read from ",
                      file_list(checkpoint_, files_holding(tensor, share.box)), kFaultyMemory);
      }
    }
  }

  static constexpr const char* kFaultyMemory =
      "; load again, and if it recurs, test that host's memory, device and network";

  Loader& loader_;
  Job& job_;
  const Checkpoint& checkpoint_;
  const Placement& placement_;
  int tp_index_;
  std::vector<std::size_t> first_slot_;
  DigestSums as_read_;
  DigestSums as_held_;
  std::optional<TensorDigests> stored_;
};

}  // namespace

void load_and_check(Loader& loader) {
  if (!loader.source().options().verify) return loader.load();
  if (loader.placement().offloads()) {
    throw refusal("--verify checks memory, and some modules are mapped to disk; give them room, ",
                  "or check the files with `tpload verify`");
  }
  LoadCheck check(loader);
  loader.load();
  const double loaded_at = now();
  check.conclude();
  loader.source().timeline().add("verify", loaded_at);
}

}  // namespace tpload
