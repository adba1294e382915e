#pragma once

#include "api/matching.h"
#include "placement/mesh.h"
#include "placement/slicing.h"

// Each rank says which boxes it wants, and from that all derive the same slicings.

namespace tpload {

/// Wishes of different ranks with the same key are served by the same reads.
struct WishKey {
  int device = 0;  ///< 0 for host memory, 1 for the rank's own GPU, then its other GPUs.
  std::size_t tensor = 0;
  DType dtype = DType::uint8;
  int copy = 0;  ///< Tells apart the slots of one rank that want the same.

  auto operator<=>(const WishKey&) const = default;
  auto fields() { return std::tie(device, tensor, dtype, copy); }
};

struct Wish {
  WishKey key;
  std::vector<Portion> portions;

  auto fields() { return std::tie(key, portions); }
};

struct JobWishes {
  Mesh mesh;  ///< One stage. Where the ranks' wishes repeat, the repeats are its replicas.
  std::map<WishKey, Slicing> slicings;  ///< They have no shapes, and no padding yet.
};

/// Collective. The boxes of different ranks may overlap in any way.
JobWishes gather_wishes(Job& job, const std::vector<Wish>& own);

}  // namespace tpload
