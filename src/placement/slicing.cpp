#include "placement/slicing.h"

namespace tpload {

const Share::Holder* Share::holder(int tp_index) const {
  const auto found = std::ranges::lower_bound(holders, tp_index, {}, &Holder::tp_index);
  return found != holders.end() && found->tp_index == tp_index ? &*found : nullptr;
}

std::span<const Share> Slicing::near(const Box& box) const {
  if (axis < 0) return shares;
  const Range range = box.along(axis);
  const auto first = std::ranges::partition_point(
      shares, [&](const Share& share) { return share.box.along(axis).end <= range.begin; });
  const auto last = std::partition_point(
      first, shares.end(), [&](const Share& share) { return share.box.origin[axis] < range.end; });
  return {first, last};
}

Slicing slice_tensor(const Dims& shape, const SplitRule* rule, int tp) {
  const Box whole = Box::whole(shape);
  Slicing slicing{.shapes = {shape}, .padding = {std::nullopt}};
  if (rule == nullptr || (tp == 1 && rule->sections.front().pad_to == 1)) {
    if (whole.elements() == 0) return slicing;
    Share& share = slicing.shares.emplace_back(Share{whole});
    for (int index = 0; index < tp; ++index) share.holders.push_back({index, whole.origin});
    return slicing;
  }

  const int axis = slicing.axis = rule->axis;
  slicing.shapes = std::vector(tp, shape.with(axis, 0));
  slicing.padding = std::vector<std::optional<Box>>(tp);
  int64_t section_start = 0;
  for (const Split& section : rule->sections) {
    for (int index = 0; index < tp; ++index) {
      const Range part = section.part(tp, index);
      const int64_t real = std::clamp<int64_t>(section.extent() - part.begin, 0, part.size());
      const int64_t at = slicing.shapes[index][axis];
      slicing.shapes[index][axis] += part.size();
      if (real < part.size())
        slicing.padding[index] = whole.with(axis, {at + real, at + part.size()});

      const int64_t begin = section_start + part.begin;
      const Box box = whole.with(axis, {begin, begin + real});
      if (box.elements() == 0) continue;
      if (slicing.shares.empty() || slicing.shares.back().box != box)
        slicing.shares.push_back({box});
      slicing.shares.back().holders.push_back({index, whole.origin.with(axis, at)});
    }
    section_start += section.extent();
  }
  return slicing;
}

void for_each_share_in(const Slicing& slicing, int tp_index, const Memory& band,
                       const std::function<void(const Share&, const Memory&)>& visit) {
  for (const Share& share : slicing.shares) {
    const Share::Holder* holder = share.holder(tp_index);
    if (holder == nullptr) continue;
    if (const auto part = intersect({holder->at, share.box.shape}, band.view.box)) {
      const Dims origin = translated(part->origin, holder->at, share.box.origin);
      visit(share, {band.base, band.view.narrowed(*part).moved_to(origin)});
    }
  }
}

}  // namespace tpload
