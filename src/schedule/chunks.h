#pragma once

#include <utility>

#include "schedule/portions.h"

namespace tpload {

/// Regions start at multiples of this in staging, as NCCL's wide copies need.
inline constexpr int64_t kStagingAlignment = 16;

/// The offset of the next `bytes` in a box of staging.
inline int64_t take_room(int64_t& filled, int64_t bytes) {
  return std::exchange(filled, filled + round_up(bytes, kStagingAlignment));
}

/// Stored elements that one rank reads in one go. Aligned, its regions take at most twice the
/// budget's `chunk`.
struct Chunk {
  int slot = 0;
  View view;
  int reader = 0;
  std::span<const Region> regions;
  const Piece* piece = nullptr;  ///< `view` is a part of it.

  int64_t bytes(const Region& region) const { return region.box.elements() * width(view.dtype); }
  int64_t staged_bytes(const Region& region) const {
    return round_up(bytes(region), kStagingAlignment);
  }
  int64_t bytes_read() const;
};

using ChunkVisitor = std::function<void(const Chunk&)>;

/// Cuts what one rank holds into chunks that it reads itself.
void for_each_own_chunk(const PlanRequest& request, int rank, const ChunkVisitor& visit);

}  // namespace tpload
