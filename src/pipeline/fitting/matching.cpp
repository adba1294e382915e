#include "pipeline/fitting/matching.h"

#include <cstring>
#include <set>

#include "core/errors.h"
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

  auto fields() { return std::tie(missing, unexpected, misshapen, used); }
};

bool same_values(Mover& mover, const LogicalTensor& a, const LogicalTensor& b) {
  if (a.shape != b.shape || a.dtype != b.dtype) return false;
  if (to_wire(a.pieces) == to_wire(b.pieces)) return true;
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

std::vector<Portion> portions_of(const Slot::Region& region) {
  std::vector<Portion> portions(1);
  for (const std::vector<Range>& runs : region.runs) {
    std::vector<Portion> longer;
    int64_t at = 0;
    for (const Range& run : runs) {
      if (run.size() == 0) continue;
      for (Portion portion : portions) {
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

/// The slots' names tell a rank's stage, so of the mesh only tp counts.
int tp_size(const MeshSettings& given, int ranks) {
  const int64_t groups = int64_t{given.pp.value_or(1)} * given.dp;
  const int64_t tp = given.tp.value_or(ranks / groups);
  if (tp > 0 && ranks % (tp * groups) == 0) return static_cast<int>(tp);
  throw refusal("tp, pp and dp do not divide the job's ", counted(ranks, "rank"), "; change them");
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
        tp_(tp_size(request.mesh, mover.job().size())),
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
          same_values(mover_, tensors_[*first], tensors_[content->tensor])) {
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
    if (a.dtype != b.dtype || a.shape != b.shape || a.region != b.region || a.storage != b.storage)
      return false;
    Content& content = contents_[later].value();
    if (contents_[earlier].value().tensor == content.tensor) {
      content.leader = earlier;
      return true;
    }
    if (a.storage) {
      complain(b, "is one tensor with ", in_quotes(a.name),
               " here, and the two are stored with different values; untie them");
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
      return;
    }
    const LogicalTensor& tensor = tensors_[content->tensor];
    if (slot.dtype != tensor.dtype && !(is_castable(slot.dtype) && is_castable(tensor.dtype))) {
      complain(slot, "is ", slot.dtype, " here, and ", tensor.dtype,
               " in the checkpoint; only fp16, bf16, fp32 and fp64 are cast");
    }
    if (!slot.region) {
      choose_by_shape(slot, *content);
    } else if (slot.region->whole_shape == tensor.shape) {
      content->portions = portions_of(*slot.region);
    } else {
      complain(slot, "is ", slot.region->whole_shape, " here, and ", tensor.shape,
               " in the checkpoint");
    }
    if (!slot.storage) return;
    const View view = slot.memory().view;
    if (!has_own_elements(view)) complain(slot, "has elements that share memory; clone it");
    if (content->padding && !view.narrowed(*content->padding).is_dense())
      complain(slot, "holds padding, so it must be contiguous");
  }

  void choose_by_shape(const Slot& slot, Content& content) {
    const Dims& whole = tensors_[content.tensor].shape;
    const int index = mover_.job().rank() % tp_;
    const Slicing* slicing = slicings_.empty() ? nullptr : slicings_[content.tensor].get();
    if (slicing != nullptr && slicing->is_held_by(index) && slicing->shapes[index] == slot.shape) {
      for (const Share& share : slicing->shares) {
        if (const Share::Holder* holder = share.holder(index))
          content.portions.push_back({share.box, holder->at});
      }
      content.padding = slicing->padding[index];
    } else if (slot.shape != whole) {
      const bool sliced = slicing != nullptr && slicing->shapes[index] != whole;
      complain(slot, "is ", slot.shape, " here, and ", whole, " in the checkpoint",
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
    for (std::size_t i = 0; i < used.size(); ++i) used[i] = used[i] || one.used.at(i) != 0;
  }
  for (std::size_t i = 0; i < used.size(); ++i) {
    const std::string& name = checkpoint.tensors[i].name;
    if (!used[i] && !(recipient.ignores && recipient.ignores(name))) all.unexpected.push_back(name);
  }
  return all;
}

void require_fit(const Findings& findings, const Checkpoint& checkpoint, bool strict) {
  if (findings.misshapen.empty() &&
      (!strict || (findings.missing.empty() && findings.unexpected.empty()))) {
    return;
  }
  std::string text;
  const auto list = [&](const char* title, const std::vector<std::string>& names) {
    if (!names.empty()) text += cat("\n  ", title, ": ", printable(join(names)));
  };
  list("missing from the checkpoint", findings.missing);
  list("unexpected in the checkpoint", findings.unexpected);
  for (const std::string& line : findings.misshapen) text += "\n  misshapen: " + line;
  throw refusal(printable(checkpoint.folder),
                " does not fit the model, and nothing was written:", text,
                "\nBuild the model from this checkpoint's config",
                findings.misshapen.empty()
                    ? ", or allow a partial load (strict=False; in C++, Match::partial)"
                    : "");
}

}  // namespace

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
