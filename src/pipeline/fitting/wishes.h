#pragma once

#include "pipeline/fitting/matching.h"

// Each rank says which boxes it wants, and from that all derive the same placement.

namespace tpload {

/// Wishes of different ranks with the same key are served by the same reads.
struct WishKey {
  Home home;  ///< Stage 0 is the rank's own GPU, and further stages are its others.
  std::size_t tensor = 0;
  DType dtype = DType::uint8;
  int copy = 0;  ///< Tells apart the slots of one rank that want the same.

  auto operator<=>(const WishKey&) const = default;
  auto fields() { return std::tie(home.tier, home.stage, tensor, dtype, copy); }
};

struct Wish {
  WishKey key;
  std::vector<HeldPortion> portions;
  Dims shape;
  std::optional<Box> padding;
  bool is_new = false;  ///< Whether it has yet to get its memory.

  auto fields() { return std::tie(key, portions, shape, padding, is_new); }
};

struct JobWishes {
  /// Of one stage. Where the ranks' wishes repeat, the repeats are its replicas. Its usage counts
  /// only new tensors, and on the emptiest rank: it is held against the poorest rank's memory.
  Placement placement;

  std::map<WishKey, std::size_t> placed;  ///< Into the placement's tensors.
};

/// Collective. The boxes of different ranks may overlap in any way.
JobWishes gather_wishes(Job& job, const std::vector<Wish>& own);

}  // namespace tpload
