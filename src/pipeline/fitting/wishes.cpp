#include "pipeline/fitting/wishes.h"

#include "core/grid.h"
#include "core/wire.h"

namespace tpload {
namespace {

/// The wishes for one key, each with its seat.
using Claims = std::vector<std::pair<int, Wish>>;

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

Slicing slicing_of(const Claims& claims, int seats) {
  Slicing slicing{.shapes = std::vector<Dims>(seats, Dims{0}),
                  .padding = std::vector<std::optional<Box>>(seats),
                  .is_wished_by = std::vector<bool>(seats)};
  Grid grid;
  for (const auto& [seat, wish] : claims) {
    slicing.shapes[seat] = wish.shape;
    slicing.is_wished_by[seat] = true;
    slicing.padding[seat] = wish.padding;
    for (const HeldPortion& portion : wish.portions) grid.add_edges(portion.box);
  }
  std::map<Dims, Share> shares;
  for (const auto& [seat, wish] : claims) {
    for (const HeldPortion& portion : wish.portions) {
      for (const Box& cell : grid.cells_of(portion.box)) {
        Share& share = shares.try_emplace(cell.origin, Share{cell}).first->second;
        share.holders.push_back({seat, translated(cell.origin, portion.box.origin, portion.at)});
      }
    }
  }
  for (auto& [origin, share] : shares) slicing.shares.push_back(std::move(share));
  if (const auto axis = grid.only_cut_axis()) slicing.axis = *axis;
  return slicing;
}

}  // namespace

JobWishes gather_wishes(Job& job, const std::vector<Wish>& own) {
  const auto by_seat = from_wire<std::vector<std::string>>(job.reduce(to_wire(own), first_replica));
  const int seats = static_cast<int>(by_seat.size());
  JobWishes wishes{{.mesh = {.tp = seats, .dp = job.size() / seats}, .follows_caller = true}};
  Placement& placement = wishes.placement;
  std::map<WishKey, Claims> claims;
  for (int seat = 0; seat < seats; ++seat) {
    std::map<Home, int64_t> usage;
    for (Wish& wish : from_wire<std::vector<Wish>>(by_seat[seat])) {
      if (wish.is_new) usage[wish.key.home] += wish.shape.product() * width(wish.key.dtype);
      Claims& alike = claims[wish.key];
      alike.emplace_back(seat, std::move(wish));
    }
    if (seat == 0) placement.usage = usage;
    for (auto& [home, bytes] : placement.usage) bytes = std::min(bytes, usage[home]);
  }
  for (const auto& [key, alike] : claims) {
    wishes.placed.emplace(key, placement.tensors.size());
    placement.tensors.push_back({key.tensor,
                                 key.dtype,
                                 std::make_shared<Slicing>(slicing_of(alike, seats)),
                                 {0},
                                 {key.home}});
  }
  return wishes;
}

}  // namespace tpload
