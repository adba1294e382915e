#include "model/split.h"

#include <algorithm>

#include "core/text.h"

namespace tpload {
namespace {

bool cannot_deal(int64_t things, int64_t ranks, bool uneven) {
  return things < ranks || (!uneven && things % ranks != 0);
}

Range things_of(const Split& split, int tp, int index) {
  if (split.kind == Split::Kind::vocabulary)
    return dealt(round_up(round_up(split.count, split.pad_to), tp), tp, index);
  const int64_t groups = split.dealt_count();
  const int64_t per_group = split.count / groups;
  if (tp <= groups) {
    const Range own = dealt(ceil_div(groups, split.bundle), tp, index);
    return {own.begin * split.bundle * per_group,
            std::min(own.end * split.bundle, groups) * per_group};
  }
  const int64_t sharers = tp / groups;
  const int64_t first = index / sharers * per_group;
  const Range own =
      split.kind == Split::Kind::heads ? dealt(per_group, sharers, index % sharers) : Range{0, 1};
  return {first + own.begin, first + own.end};
}

std::optional<std::string> heads_obstacle(const Split& split, int tp, bool uneven) {
  const int64_t groups = split.dealt_count();
  const bool grouped = split.kind == Split::Kind::kv_heads || groups != split.count;
  if (tp <= groups || !grouped) {
    if (!cannot_deal(groups, tp, uneven)) return std::nullopt;
    return cat("its ", groups, grouped ? " KV" : "", " heads do not divide by ", tp);
  }
  if (tp % groups != 0) return cat(tp, " ranks are no multiple of its ", groups, " KV heads");
  if (split.kind == Split::Kind::kv_heads ||
      !cannot_deal(split.count / groups, tp / groups, uneven))
    return std::nullopt;
  return cat("its ", split.count, " heads do not divide by ", tp);
}

std::optional<std::string> plain_obstacle(const Split& split, int tp, bool uneven) {
  if (split.kind == Split::Kind::vocabulary) {
    const int64_t padded = round_up(split.count, split.pad_to);
    if (split.pad_to == 1 || uneven || padded % tp == 0) return std::nullopt;
    return cat("this layout pads the vocabulary to ", padded, " rows, which do not divide by ", tp);
  }
  if (split.kind != Split::Kind::rows) return heads_obstacle(split, tp, uneven);
  if (!cannot_deal(split.count, tp, uneven)) return std::nullopt;
  return cat("its ", split.count, split.unit == 1 ? " rows" : cat(" runs of ", split.unit, " rows"),
             " (", printable(split.name), ") do not divide by ", tp);
}

bool cuts_a_block(const Split& split, int tp, bool uneven) {
  const int64_t groups = split.dealt_count();
  if (split.kind != Split::Kind::vocabulary && tp <= groups &&
      (ceil_div(groups, split.bundle) < tp || (!uneven && groups % (split.bundle * tp) != 0))) {
    return true;
  }
  for (int index = 0; index < tp; ++index) {
    if (things_of(split, tp, index).begin * split.unit % split.block != 0) return true;
  }
  return false;
}

}  // namespace

std::optional<std::string> Split::obstacle(int tp, bool uneven) const {
  if (tp == 1) return std::nullopt;
  if (auto plain = plain_obstacle(*this, tp, uneven)) return plain;
  if (!cuts_a_block(*this, tp, uneven)) return std::nullopt;
  return cat("its ", rows(), " rows (", printable(name),
             ") would be cut inside a quantisation block", block > 1 ? cat(" of ", block) : "");
}

Range Split::part(int tp, int index) const {
  const Range things = things_of(*this, tp, index);
  return {packing.packed(things.begin * unit), packing.packed(things.end * unit)};
}

}  // namespace tpload
