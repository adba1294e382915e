#pragma once

#include "engine/factor_cache.h"

namespace tpload {

/// Reads the memory's box of a piece that is no sum.
using Gather = std::function<void(const Piece&, const Memory&)>;

/// Adds a product to `window`, a dense fp32 part of `chunk`. Of each factor it reads no more than
/// the chunk needs, in panels that the chunk's other windows share.
void add_product(const Product& product, const Box& chunk, const Memory& window, FactorCache& cache,
                 const Gather& gather);

}  // namespace tpload
