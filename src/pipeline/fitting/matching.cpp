#include "pipeline/fitting/matching.h"

#include <cstring>
#include <set>

#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "pipeline/move/band_stream.h"

namespace tpload {
namespace {

/// What does not fit, on one rank or on all.
struct Findings {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> misshapen;
  std::string used;  ///< A flag for each of the checkpoint's tensors.

  /// Unused tensors that were meant to change the weights: an overlay's own, or an adapter's.
  std::vector<std::string> unapplied;

  /// Whether a partial load would leave a tensor without values, or a weight without its scale.
  bool would_be_garbage = false;

  auto fields() {
    return std::tie(missing, unexpected, misshapen, used, unapplied, would_be_garbage);
  }
};

/// No rank can read all of a live source, so there only one tensor under two names counts.
bool same_values(Mover& mover, const LogicalTensor& a, const LogicalTensor& b, bool is_live) {
  if (a.shape != b.shape || a.dtype != b.dtype) return false;
  if (to_wire(a.pieces) == to_wire(b.pieces)) return true;
  if (is_live) return false;
  std::atomic<bool> same = true;
  BandStream stream(mover, BandStream::Turns::alone, "comparing");
  stream.add({{&mover, &a, a.dtype}, {&mover, &b, b.dtype}}, Box::whole(a.shape),
             [&](std::span<const Memory> bands) {
               if (std::memcmp(bands[0].data(), bands[1].data(), bands[0].view.bytes()) != 0)
                 same = false;
             });
  stream.finish();
  return same;
}

/// Whether no two elements share an address, as they do in an expanded tensor.
bool has_own_elements(const View& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < view.box.ndim(); ++axis) {
    if (view.box.shape[axis] > 1) axes.emplace_back(view.strides[axis], view.box.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = width(view.dtype);
  for (const auto& [stride, extent] : axes) {
    if (stride < reach) return view.box.elements() == 0;
    reach += stride * (extent - 1);
  }
  return true;
}

/// This rank's half of the matching.
class Matcher {
 public:
  Matcher(Mover& mover, const Checkpoint& checkpoint, const StoredNames& names,
          const Recipient& recipient, const PlaceRequest& request)
      : mover_(mover),
        checkpoint_(checkpoint),
        division_(request.division),
        tensors_(checkpoint.tensors),
        slots_(recipient.slots),
        names_(names),
        standing_(recipient.standing.value_or(
            Recipient::Standing{mover.job().rank(), mover.job().size()})),
        tp_(callers_tp(request.mesh, standing_.count)),
        findings_{.used = std::string(tensors_.size(), 0)},
        contents_(slots_.size()) {
    std::map<int, std::vector<std::size_t>> ties;
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      if (const auto tensor = names_.find(slots_[slot].name)) {
        contents_[slot] = {.tensor = *tensor, .leader = slot};
        findings_.used[*tensor] = 1;
      }
      if (const std::optional<int>& tie = slots_[slot].tie) ties[*tie].push_back(slot);
    }
    for (const auto& [number, members] : ties) follow_tie(members);
    divide_if_needed();
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) check(slots_[slot], contents_[slot]);
    // In a transfer, rank 0 may have no model to ask.
    for (std::size_t i = 0; recipient.standing && recipient.ignores && i < tensors_.size(); ++i) {
      if (findings_.used[i] == 0 && recipient.ignores(tensors_[i].name)) findings_.used[i] = 1;
    }
  }

  const Findings& findings() const { return findings_; }
  std::vector<std::optional<Content>> take_contents() { return std::move(contents_); }

 private:
  /// A tie holds unless its members are stored with different values.
  void follow_tie(const std::vector<std::size_t>& members) {
    std::optional<std::size_t> first;
    for (const std::size_t slot : members) {
      if (const auto& content = contents_[slot]; content && !first) first = content->tensor;
    }
    if (!first) return;
    for (const std::size_t slot : members) {
      std::optional<Content>& content = contents_[slot];
      if (!content || content->tensor == *first ||
          same_values(mover_, tensors_[*first], tensors_[content->tensor], checkpoint_.is_live)) {
        content = {.tensor = *first, .leader = slot};
      }
      for (std::size_t i = 0; members[i] != slot; ++i) {
        if (join_if_alike(members[i], slot)) break;
      }
    }
  }

  bool join_if_alike(std::size_t earlier, std::size_t later) {
    const Slot& a = slots_[earlier];
    const Slot& b = slots_[later];
    if (a.dtype != b.dtype || a.shape != b.shape || a.region != b.region ||
        a.storage != b.storage || a.destination != b.destination) {
      return false;
    }
    Content& content = contents_[later].value();
    if (contents_[earlier].value().tensor == content.tensor) {
      content.leader = earlier;
      return true;
    }
    if (a.storage) {
      complain(b, "is one tensor with ", in_quotes(a.name), " here, and ",
               checkpoint_.is_live ? "two in the source; tie them there, or leave one out"
                                   : "the two are stored with different values; untie them");
    }
    return false;
  }

  /// A model that is whole on every rank needs no architecture, and no tp size that divides.
  void divide_if_needed() {
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      const std::optional<Content>& content = contents_[slot];
      if (!content || slots_[slot].region || slots_[slot].shape == tensors_[content->tensor].shape)
        continue;
      try {
        slicings_ = divide_tensors(checkpoint_, tp_, division_);
      } catch (const Error& error) {
        why_no_slices_ = error.what();
      }
      return;
    }
  }

  void check(const Slot& slot, std::optional<Content>& content) {
    if (!content) {
      if (!slot.storage || !names_.is_computed(slot.name)) findings_.missing.push_back(slot.name);
      findings_.would_be_garbage |= !slot.storage;
      return;
    }
    const LogicalTensor& tensor = tensors_[content->tensor];
    if (slot.dtype != tensor.dtype && !(is_castable(slot.dtype) && is_castable(tensor.dtype))) {
      complain(slot, "is ", slot.dtype, " here, and ", tensor.dtype, " in the ", checkpoint_.noun(),
               "; only fp16, bf16, fp32 and fp64 are cast");
    }
    if (!slot.region) {
      choose_by_shape(slot, *content);
    } else if (slot.region->whole_shape == tensor.shape) {
      content->portions = portions_of(*slot.region);
    } else {
      complain(slot, "is ", slot.region->whole_shape, " here, and ", tensor.shape, " in the ",
               checkpoint_.noun());
    }
    if (!slot.storage) return;
    const View view = slot.memory().view;
    if (!has_own_elements(view)) complain(slot, "has elements that share memory; clone it");
    if (content->padding && !view.narrowed(*content->padding).is_dense())
      complain(slot, "holds padding, so it must be contiguous");
  }

  void choose_by_shape(const Slot& slot, Content& content) {
    const Dims& whole = tensors_[content.tensor].shape;
    const int index = standing_.index % tp_;
    const Slicing* slicing = slicings_.empty() ? nullptr : slicings_[content.tensor].get();
    if (slicing != nullptr && slicing->is_held_by(index) && slicing->shapes[index] == slot.shape) {
      content.portions = portions_of(*slicing, index);
      content.padding = slicing->padding[index];
    } else if (slot.shape != whole) {
      const bool sliced = slicing != nullptr && slicing->shapes[index] != whole;
      complain(slot, "is ", slot.shape, " here, and ", whole, " in the ", checkpoint_.noun(),
               sliced ? cat(", or ", slicing->shapes[index], " at tp ", tp_) : "");
      if (!why_no_slices_.empty())
        findings_.misshapen.push_back("slices cannot be had: " + std::exchange(why_no_slices_, {}));
    } else if (whole.product() > 0) {
      content.portions.push_back({Box::whole(whole), Dims::zeros(whole.size())});
    }
  }

  template <class... Parts>
  void complain(const Slot& slot, const Parts&... parts) {
    findings_.misshapen.push_back(cat(in_quotes(slot.name), ' ', parts...));
  }

  Mover& mover_;
  const Checkpoint& checkpoint_;
  Division division_;
  const std::vector<LogicalTensor>& tensors_;
  const std::vector<Slot>& slots_;
  const StoredNames& names_;
  Recipient::Standing standing_;
  int tp_;
  std::vector<std::shared_ptr<const Slicing>> slicings_;
  std::string why_no_slices_;
  Findings findings_;
  std::vector<std::optional<Content>> contents_;
};

/// A tensor is unexpected only if no rank takes it, since a pipeline stage has few of them.
Findings merge_findings(const std::vector<std::string>& by_rank, const Checkpoint& checkpoint,
                        const Recipient& recipient) {
  Findings all;
  std::vector<bool> used(checkpoint.tensors.size());
  std::set<std::string> seen;
  const auto add_new = [&](const std::vector<std::string>& items, std::vector<std::string>& list) {
    std::ranges::copy_if(items, std::back_inserter(list),
                         [&](const std::string& item) { return seen.insert(item).second; });
  };
  for (const std::string& bytes : by_rank) {
    const auto one = from_wire<Findings>(bytes);
    add_new(one.missing, all.missing);
    add_new(one.misshapen, all.misshapen);
    all.would_be_garbage |= one.would_be_garbage;
    for (std::size_t i = 0; i < used.size(); ++i) used[i] = used[i] || one.used.at(i) != 0;
  }
  for (std::size_t i = 0; i < used.size(); ++i) {
    const LogicalTensor& tensor = checkpoint.tensors[i];
    if (used[i] || (recipient.ignores && recipient.ignores(tensor.name))) continue;
    all.unexpected.push_back(tensor.name);
    all.would_be_garbage |= tensor.is_quantized_part;
    if (tensor.is_added_by_overlay || tensor.name.find(".lora_") != std::string::npos)
      all.unapplied.push_back(tensor.name);
  }
  // Then the weights are most likely there, under names that the model does not know.
  all.would_be_garbage |= !all.missing.empty() && !all.unexpected.empty();
  return all;
}

/// The first of each kind: of those that differ only in their numbers, such as a layer's.
std::vector<std::string> one_of_each_kind(const std::vector<std::string>& texts) {
  std::vector<std::pair<const std::string*, int64_t>> kinds;
  std::map<std::string, std::size_t> kind_of;
  for (const std::string& text : texts) {
    std::vector<std::string> parts = split_text(text, '.');
    std::erase_if(parts, [](const std::string& part) { return parse_integer(part).has_value(); });
    const auto [kind, is_new] = kind_of.try_emplace(join(parts, "."), kinds.size());
    if (is_new) kinds.emplace_back(&text, -1);
    ++kinds[kind->second].second;
  }
  return transformed(kinds, [](const auto& kind) {
    return *kind.first + (kind.second > 0 ? cat(" (and ", kind.second, " like it)") : "");
  });
}

void require_fit(const Findings& findings, const Checkpoint& checkpoint, bool strict) {
  if (!findings.unapplied.empty()) {
    throw refusal("the model has no place for an overlay's or an adapter's tensors, and nothing ",
                  "was written: ", printable(join(findings.unapplied, ", ", 4)),
                  "; merge a LoRA with --adapter, or load into a model that has them");
  }
  if (findings.misshapen.empty() &&
      (!strict || (findings.missing.empty() && findings.unexpected.empty()))) {
    return;
  }
  constexpr std::size_t kMostKinds = 12;
  std::string text;
  const auto list = [&](const std::string& title, const std::vector<std::string>& names) {
    if (!names.empty())
      text += cat("\n  ", title, ": ", printable(join(one_of_each_kind(names), ", ", kMostKinds)));
  };
  list(cat("missing from the ", checkpoint.noun()), findings.missing);
  list(cat("unexpected in the ", checkpoint.noun()), findings.unexpected);
  if (!findings.misshapen.empty()) {
    constexpr const char* kLine = "\n  misshapen: ";
    text += kLine + join(one_of_each_kind(findings.misshapen), kLine, kMostKinds);
  }
  throw refusal(printable(checkpoint.folder),
                " does not fit the model, and nothing was written:", text,
                "\nBuild the model from this ", checkpoint.noun(), "'s config",
                findings.misshapen.empty() && !findings.would_be_garbage
                    ? ", or allow a partial load (strict=False; in C++, Match::partial)"
                    : "");
}

}  // namespace

std::vector<HeldPortion> portions_of(const Slot::Region& region) {
  std::vector<HeldPortion> portions(1);
  for (const std::vector<Range>& runs : region.runs) {
    std::vector<HeldPortion> longer;
    int64_t at = 0;
    for (const Range& run : runs) {
      if (run.size() == 0) continue;
      for (HeldPortion portion : portions) {
        portion.box.origin.push_back(run.begin);
        portion.box.shape.push_back(run.size());
        portion.at.push_back(at);
        longer.push_back(portion);
      }
      at += run.size();
    }
    portions = std::move(longer);
  }
  return portions;
}

std::vector<HeldPortion> portions_of(const Slicing& slicing, int tp_index) {
  std::vector<HeldPortion> portions;
  for (const Share& share : slicing.shares) {
    if (const Share::Holder* holder = share.holder(tp_index))
      portions.push_back({share.box, holder->at});
  }
  return portions;
}

Matching match_slots(Mover& mover, const Checkpoint& checkpoint, const StoredNames& names,
                     const Recipient& recipient, const PlaceRequest& request) {
  Matcher matcher(mover, checkpoint, names, recipient, request);
  auto findings = from_wire<Findings>(
      mover.job().reduce(to_wire(matcher.findings()), [&](const std::vector<std::string>& all) {
        return to_wire(merge_findings(all, checkpoint, recipient));
      }));
  require_fit(findings, checkpoint, recipient.strict);
  return {matcher.take_contents(), std::move(findings.missing), std::move(findings.unexpected)};
}

}  // namespace tpload
