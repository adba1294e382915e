#pragma once

#include <span>

#include "checkpoint/checkpoint.h"

namespace tpload {

/// What one tensor-parallel shard stores under some name.
struct ShardSlice {
  int shard = 0;
  StoredTensor* tensor = nullptr;
};

/// Puts a tensor together from its slices, by the rule that split it: repeated KV heads and
/// replicas count once, and padding is dropped. Throws unless the result has the rule's shape.
/// It may move the slices' names and pieces away.
LogicalTensor join_shards(std::span<const ShardSlice> slices, const ModelTensor& rule,
                          const Catalog& catalog);

}  // namespace tpload
