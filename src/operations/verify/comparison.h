#pragma once

#include "operations/verify/values.h"
#include "pipeline/move/band_stream.h"

namespace tpload {

/// The same box of two tensors. One with no inputs is passed over.
struct ComparedPair {
  std::vector<BandStream::Input> inputs;
  Box box;
};

/// Collective. Every rank gives the same pairs, and they share the work, in `mover`'s staging.
std::vector<Difference> compare_pairs(Mover& mover, const std::vector<ComparedPair>& pairs);

/// "3 of 96 elements, by at most 0.005".
std::string describe(const Difference& difference, int64_t elements);

}  // namespace tpload
