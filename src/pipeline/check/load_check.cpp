#include "pipeline/check/load_check.h"

#include "core/errors.h"
#include "device/copy.h"

namespace tpload {
namespace {

/// Numbers the shares of all tensors: each tensor's first, and then their count.
std::vector<std::size_t> first_slots(const Placement& placement) {
  std::vector<std::size_t> first{0};
  for (const PlacedTensor& placed : placement.tensors)
    first.push_back(first.back() + placed.slicing->shares.size());
  return first;
}

bool covers(const Slicing& slicing, const LogicalTensor& tensor) {
  int64_t elements = 0;
  for (const Share& share : slicing.shares) elements += share.box.elements();
  return elements == tensor.shape.product();
}

constexpr const char* kFaultyMemory =
    "; load again, and if it recurs, test that host's memory, device and network";

}  // namespace

LoadCheck::LoadCheck(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
                     const std::optional<Disassembly>& disassembly)
    : mover_(mover),
      job_(mover.job()),
      checkpoint_(checkpoint),
      placement_(placement),
      disassembly_(disassembly),
      in_files_(disassembly ? disassembly->stored() : checkpoint),
      tp_index_(placement.mesh.tp_index_of(job_.rank())),
      first_slot_(first_slots(placement)),
      as_read_(first_slot_.back()),
      as_held_(first_slot_.back()),
      read_whole_for_(checkpoint.tensors.size()) {
  if (placement.offloads()) {
    throw refusal("--verify checks memory, and some modules are mapped to disk; give them room, ",
                  "or check the files with `tpload verify`");
  }
  if (!checkpoint.recorded_digests.empty()) as_stored_.emplace(in_files_);
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    if (covers(slicing_of(i), stored(i))) read_whole_for_[placement.tensors[i].stored] = i;
  }
  mover.set_observer(this);
}

void LoadCheck::conclude(std::span<const HeldTensor> held, std::vector<std::string>& warnings) {
  job_.enter("verify");
  if (as_stored_) require_recorded_digests(*as_stored_, warnings);
  const std::vector<HeldTensor> parts = parts_not_seen(held);
  for_each_held_band(job_, mover_.pool(), parts, mover_.settings().staging, "verifying",
                     [&](std::size_t i, const Memory& band) { add_held(parts[i].index, band); });
  require_held_as_read(held);
  job_.barrier();
}

std::vector<HeldTensor> LoadCheck::parts_not_seen(std::span<const HeldTensor> held) const {
  std::vector<HeldTensor> parts;
  for (const HeldTensor& whole : held) {
    const auto add = [&](const Box& box) {
      parts.push_back({whole.index, whole.memory.narrowed(box), {}, whole.gpu, whole.device});
    };
    if (!whole.device->is_host()) {
      add(whole.memory.view.box);
      continue;
    }
    for (auto [next, end] = received_.equal_range(whole.index); next != end; ++next)
      add(next->second);
    if (const auto& padding = slicing_of(whole.index).padding[tp_index_]) add(*padding);
  }
  return parts;
}

void LoadCheck::on_receipt(const Target& target, const Box& box) {
  received_.emplace(target.tensor, box);
}

void LoadCheck::on_read(const Target& target, const Memory& read, bool is_placed) {
  for (const Share& share : slicing_of(target.tensor).near(read.view.box)) {
    if (const auto box = intersect(share.box, read.view.box))
      add_read(target, share, read.narrowed(*box), is_placed);
  }
}

void LoadCheck::add_read(const Target& target, const Share& share, const Memory& part,
                         bool is_placed) {
  const std::size_t tensor = target.tensor;
  const Box& box = part.view.box;
  // The placement says where it belongs, so a plan that put it elsewhere is caught.
  std::optional<Memory> held;
  if (const Share::Holder* holder = is_placed ? share.holder(tp_index_) : nullptr) {
    held = target.part(translated(box.origin, share.box.origin, holder->at), box.shape);
    held->view = held->view.moved_to(box.origin);
  }
  const bool is_in_place = held && held->base == part.base && held->view == part.view;
  // Read straight into its only holder, it would be compared with nothing but itself.
  const Digest digest =
      is_in_place && has_one_holder(tensor, share) ? 0 : digest_as_placed(tensor, part);
  if (held)
    as_held_.add(slot(tensor, share), is_in_place ? digest : digest_as_placed(tensor, *held), box);
  if (target.is_reread && first_holder(placement_, tensor, share) != job_.rank()) return;
  as_read_.add(slot(tensor, share), digest, box);
  const std::size_t in_checkpoint = placement_.tensors[tensor].stored;
  if (read_whole_for_[in_checkpoint] == tensor) add_as_stored(in_checkpoint, part);
}

bool LoadCheck::has_one_holder(std::size_t tensor, const Share& share) const {
  return share.holders.size() == 1 && placement_.tensors[tensor].stages.size() == 1 &&
         placement_.mesh.dp == 1;
}

void LoadCheck::add_as_stored(std::size_t tensor, const Memory& part) {
  if (!as_stored_) return;
  TensorDigests& digests = *as_stored_;
  if (!disassembly_) return digests.add(tensor, part);
  disassembly_->for_each_part(
      tensor, part, [&](std::size_t source, const Memory& bit) { digests.add(source, bit); });
}

/// By tensor in the files.
std::vector<bool> LoadCheck::find_read_whole() const {
  std::vector<int64_t> elements(in_files_.tensors.size());
  for (std::size_t i = 0; i < read_whole_for_.size(); ++i) {
    if (!read_whole_for_[i]) continue;
    if (!disassembly_) {
      elements[i] = checkpoint_.tensors[i].shape.product();
      continue;
    }
    for (const Excerpt& excerpt : disassembly_->excerpts(i))
      elements[excerpt.source] += excerpt.box.elements();
  }
  std::vector<bool> is_whole(elements.size());
  for (std::size_t i = 0; i < elements.size(); ++i)
    is_whole[i] = elements[i] == in_files_.tensors[i].shape.product();
  return is_whole;
}

void LoadCheck::add_held(std::size_t tensor, const Memory& band) {
  const Slicing& slicing = slicing_of(tensor);
  for_each_share_in(slicing, tp_index_, band, [&](const Share& share, const Memory& part) {
    as_held_.add(slot(tensor, share), digest_as_placed(tensor, part), part.view.box);
  });
  const auto& padding = slicing.padding[tp_index_];
  const auto zeros = padding ? intersect(*padding, band.view.box) : std::nullopt;
  if (zeros && digest_box(band.narrowed(*zeros), slicing.shapes[tp_index_]) != 0) {
    throw failure("the padding of tensor ", in_quotes(stored(tensor).name),
                  " is not zero in the memory of rank ", job_.rank(), kFaultyMemory);
  }
}

Digest LoadCheck::digest_as_placed(std::size_t tensor, const Memory& part) const {
  const Dims& shape = stored(tensor).shape;
  const DType dtype = placement_.tensors[tensor].dtype;
  if (part.view.dtype == dtype) return digest_box(part, shape);
  std::array<std::byte, 16 * kKiB> buffer;
  Digest sum = 0;
  for_each_window(View::dense(part.view.box, dtype), std::ssize(buffer), [&](const View& window) {
    const Memory cast{buffer.data(), View::dense(window.box, dtype)};
    copy_elements(part.narrowed(window.box), cast);
    sum += digest_box(cast, shape);
  });
  return sum;
}

void LoadCheck::require_recorded_digests(const TensorDigests& digests,
                                         std::vector<std::string>& warnings) const {
  const std::vector<bool> is_whole = find_read_whole();
  const auto is_compared = [&](std::size_t tensor) {
    if (!disassembly_) return read_whole_for_[tensor].has_value();
    return std::ranges::all_of(disassembly_->excerpts(tensor),
                               [&](const Excerpt& excerpt) { return is_whole[excerpt.source]; });
  };
  std::vector<std::string> in_part;
  for (std::size_t i = 0; i < placement_.tensors.size(); ++i) {
    if (!is_compared(placement_.tensors[i].stored)) in_part.push_back(stored(i).name);
  }
  if (!in_part.empty()) {
    warnings.push_back("loaded only in part, so not compared with their recorded digests: " +
                       printable(join(in_part, ", ", 4)));
  }
  const DigestCheck check =
      digests.check(job_, [&](std::size_t tensor) { return is_whole[tensor]; });
  if (!check.warning.empty()) warnings.push_back(check.warning);
  if (check.mismatches.empty()) return;
  const DigestMismatch& first = check.mismatches.front();
  throw failure(describe(in_files_, first), " as read for ", job_.describe(harmed_rank(first)),
                damage_advice(check.mismatches.size()));
}

/// One that holds something from a file that is to blame.
int LoadCheck::harmed_rank(const DigestMismatch& mismatch) const {
  const auto draws_on_it = [&](std::size_t tensor) {
    if (!disassembly_) return tensor == mismatch.tensor;
    return std::ranges::count(disassembly_->excerpts(tensor), mismatch.tensor, &Excerpt::source) >
           0;
  };
  std::size_t holder = 0;
  while (holder < read_whole_for_.size() && !(read_whole_for_[holder] && draws_on_it(holder)))
    ++holder;
  if (holder == read_whole_for_.size()) return 0;
  const std::size_t tensor = read_whole_for_[holder].value();
  for (const Share& share : slicing_of(tensor).shares) {
    const auto files = files_holding(stored(tensor), share.box);
    if (job_.size() > 1 && std::ranges::find_first_of(files, mismatch.files) != files.end())
      return first_holder(placement_, tensor, share);
  }
  return 0;
}

void LoadCheck::require_held_as_read(std::span<const HeldTensor> held) const {
  const std::vector<DigestSum> as_read = as_read_.of_job(job_);
  const std::vector<DigestSum> as_held = as_held_.of_this_rank();
  for (const HeldTensor& each : held) {
    const LogicalTensor& tensor = stored(each.index);
    for (const Share& share : slicing_of(each.index).shares) {
      if (share.holder(tp_index_) == nullptr) continue;
      const DigestSum& read = as_read[slot(each.index, share)];
      const DigestSum& found = as_held[slot(each.index, share)];
      const int64_t elements = share.box.elements();
      if (found.elements == elements && found.digest * read.times(elements) == read.digest)
        continue;
      throw failure("tensor ", in_quotes(tensor.name), " in the memory of rank ", job_.rank(),
                    " is not what was read from ",
                    file_list(checkpoint_, files_holding(tensor, share.box)), kFaultyMemory);
    }
  }
}

}  // namespace tpload
