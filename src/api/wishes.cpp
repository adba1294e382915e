#include "api/wishes.h"

#include <set>

#include "core/wire.h"

namespace tpload {
namespace {

struct Claim {
  int seat = 0;
  Portion portion;
};

/// The shortest start of the list that, repeated, gives all of it.
std::string first_replica(std::vector<std::string> by_rank) {
  std::size_t period = 1;
  while (by_rank.size() % period != 0 ||
         !std::equal(by_rank.begin() + static_cast<std::ptrdiff_t>(period), by_rank.end(),
                     by_rank.begin())) {
    ++period;
  }
  by_rank.resize(period);
  return to_wire(by_rank);
}

std::vector<Box> cut_along(const std::vector<Box>& boxes, int axis, const std::set<int64_t>& cuts) {
  std::vector<Box> cells;
  for (const Box& box : boxes) {
    const Range range = box.along(axis);
    for (auto cut = cuts.find(range.begin); *cut < range.end; ++cut)
      cells.push_back(box.with(axis, {*cut, *std::next(cut)}));
  }
  return cells;
}

/// Cuts at every edge of every claim, so that two cells are either the same or apart.
Slicing slicing_of(const std::vector<Claim>& claims, int seats) {
  Slicing slicing{.padding = std::vector<std::optional<Box>>(seats)};
  if (claims.empty()) return slicing;
  const int ndim = claims.front().portion.box.ndim();
  std::vector<std::set<int64_t>> cuts(ndim);
  for (const Claim& claim : claims) {
    for (int axis = 0; axis < ndim; ++axis) {
      const Range range = claim.portion.box.along(axis);
      cuts[axis].insert({range.begin, range.end});
    }
  }

  std::map<Dims, Share> shares;
  for (const auto& [seat, portion] : claims) {
    std::vector<Box> cells{portion.box};
    for (int axis = 0; axis < ndim; ++axis) cells = cut_along(cells, axis, cuts[axis]);
    for (const Box& cell : cells) {
      Share& share = shares.try_emplace(cell.origin, Share{cell}).first->second;
      share.holders.push_back({seat, translated(cell.origin, portion.box.origin, portion.at)});
    }
  }
  for (auto& [origin, share] : shares) slicing.shares.push_back(std::move(share));

  const auto is_cut = [](const std::set<int64_t>& edges) { return edges.size() > 2; };
  if (std::ranges::count_if(cuts, is_cut) == 1)
    slicing.axis = static_cast<int>(std::ranges::find_if(cuts, is_cut) - cuts.begin());
  return slicing;
}

}  // namespace

JobWishes gather_wishes(Job& job, const std::vector<Wish>& own) {
  const auto by_seat = from_wire<std::vector<std::string>>(job.reduce(to_wire(own), first_replica));
  const int seats = static_cast<int>(by_seat.size());
  std::map<WishKey, std::vector<Claim>> claims;
  for (int seat = 0; seat < seats; ++seat) {
    for (const Wish& wish : from_wire<std::vector<Wish>>(by_seat[seat])) {
      std::vector<Claim>& list = claims[wish.key];
      for (const Portion& portion : wish.portions) list.push_back({seat, portion});
    }
  }
  JobWishes wishes{{.tp = seats, .dp = job.size() / seats}};
  for (const auto& [key, list] : claims) wishes.slicings.emplace(key, slicing_of(list, seats));
  return wishes;
}

}  // namespace tpload
