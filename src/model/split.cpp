#include "model/split.h"

#include "core/text.h"

namespace tpload {

std::optional<std::string> Split::obstacle(int tp, bool uneven) const {
  if (kind == Kind::vocabulary || tp == 1) return std::nullopt;
  const auto cannot_deal = [&](int64_t things, int64_t ranks) {
    return things < ranks || (!uneven && things % ranks != 0);
  };
  if (kind == Kind::rows) {
    if (!cannot_deal(count, tp)) return std::nullopt;
    return cat("its ", count, unit == 1 ? " rows" : cat(" blocks of ", unit, " rows"), " (", name,
               ") do not divide by ", tp);
  }
  const int64_t kv_heads = kind == Kind::heads ? groups : count;
  const bool grouped = kind == Kind::kv_heads || groups != count;
  if (tp <= kv_heads || !grouped) {
    if (!cannot_deal(kv_heads, tp)) return std::nullopt;
    return cat("its ", kv_heads, grouped ? " KV" : "", " heads do not divide by ", tp);
  }
  if (tp % kv_heads != 0) {
    return cat(tp, " ranks are no multiple of its ", kv_heads, " KV heads");
  }
  if (kind == Kind::kv_heads || !cannot_deal(count / groups, tp / groups)) return std::nullopt;
  return cat("its ", count, " heads do not divide by ", tp);
}

Range Split::part(int tp, int index) const {
  Range things;
  if (kind == Kind::vocabulary) {
    things = dealt(round_up(count, tp), tp, index);
  } else if (kind == Kind::kv_heads && tp > count) {
    things = {index * count / tp, index * count / tp + 1};
  } else if (kind != Kind::heads) {
    things = dealt(count, tp, index);
  } else if (const int64_t per_group = count / groups; tp <= groups) {
    const Range own = dealt(groups, tp, index);
    things = {own.begin * per_group, own.end * per_group};
  } else {
    const int64_t sharers = tp / groups;
    const Range own = dealt(per_group, sharers, index % sharers);
    const int64_t first = index / sharers * per_group;
    things = {first + own.begin, first + own.end};
  }
  return {things.begin * unit, things.end * unit};
}

}  // namespace tpload
