#pragma once

#include <tuple>
#include <vector>

#include "core/view.h"

// What dense bands of host memory hold.

namespace tpload {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;

  void operator+=(const NonFinite& more) {
    nans += more.nans;
    infinities += more.infinities;
  }
  auto fields() { return std::tie(nans, infinities); }
};

NonFinite count_non_finite(const Memory& band);

/// The runs of zero bytes that are at least `shortest` long, or touch an end of the band and so may
/// go on in the next.
std::vector<Range> zero_runs(const Memory& band, int64_t shortest);

struct Difference {
  int64_t elements = 0;

  /// The largest absolute difference between finite values; negative if none could be measured, as
  /// for fp8 and packed values, which mean nothing without their scales.
  double largest = -1;

  void operator+=(const Difference& more) {
    elements += more.elements;
    largest = std::max(largest, more.largest);
  }
  auto fields() { return std::tie(elements, largest); }
};

/// Of equal shapes. Elements of one dtype differ if their bits do; those of two, if their values
/// do.
Difference compare_bands(const Memory& a, const Memory& b);

}  // namespace tpload
