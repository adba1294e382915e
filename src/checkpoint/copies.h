#pragma once

#include "checkpoint/checkpoint.h"

// Where headers cannot tell whether the shards each hold the same tensor, its values are read.

namespace tpload {

/// For each piece, a hash of its first elements, up to `sample_bytes` and whatever their order in
/// the file. None is composed.
std::vector<std::uint64_t> hash_pieces(Storage& storage, const std::vector<SourceFile>& files,
                                       const std::vector<Piece>& pieces, int64_t sample_bytes);

/// Shards that were each quantised alone have scales of their own, which no join can keep.
void require_equal_scales(Storage& storage, const Checkpoint& checkpoint);

}  // namespace tpload
