#pragma once

#include <set>
#include <vector>

#include "core/box.h"

namespace tpload {

/// Cuts at every edge of some boxes, so that two of their cells are either the same or apart.
class Grid {
 public:
  /// All have the same number of axes.
  void add_edges(const Box& box);

  /// Of a box whose edges were added.
  std::vector<Box> cells_of(const Box& box) const;

  /// The axis that has more than one cell, if just one does.
  std::optional<int> only_cut_axis() const;

 private:
  std::vector<std::set<int64_t>> edges_;
};

}  // namespace tpload
