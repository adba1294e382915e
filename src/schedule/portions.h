#pragma once

#include <functional>

#include "schedule/request.h"

namespace tpload {

/// The part of some stored elements that lies in one share.
struct Region {
  const Share* share = nullptr;
  Box box;
};

/// Replaces the contents of `regions`.
void find_regions(const Slicing& slicing, const Box& box, std::vector<Region>& regions);

/// Slots in the order of their bytes, so that the job moves through each file once.
std::vector<int> in_storage_order(const std::vector<Demand>& demands);

/// Stored elements that one team reads: a part of one share, or a band across several.
struct Portion {
  int slot = 0;
  const Piece* piece = nullptr;
  View view;                     ///< A part of the piece.
  const Share* share = nullptr;  ///< Null for a band.
  int team = 0;
};

/// Deals all that anyone wants to the teams, such that each seat gets about as much from each.
/// Every rank visits the same portions in the same order.
void for_each_portion(const PlanRequest& request, const std::function<void(const Portion&)>& visit);

}  // namespace tpload
