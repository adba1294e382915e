#include "core/grid.h"

namespace tpload {

void Grid::add_edges(const Box& box) {
  edges_.resize(box.ndim());
  for (int axis = 0; axis < box.ndim(); ++axis)
    edges_[axis].insert({box.along(axis).begin, box.along(axis).end});
}

std::vector<Box> Grid::cells_of(const Box& box) const {
  std::vector<Box> cells{box};
  for (int axis = 0; axis < box.ndim(); ++axis) {
    const Range range = box.along(axis);
    std::vector<Box> finer;
    for (const Box& cell : cells) {
      for (auto edge = edges_[axis].find(range.begin); *edge < range.end; ++edge)
        finer.push_back(cell.with(axis, {*edge, *std::next(edge)}));
    }
    cells = std::move(finer);
  }
  return cells;
}

std::optional<int> Grid::only_cut_axis() const {
  const auto is_cut = [](const std::set<int64_t>& edges) { return edges.size() > 2; };
  if (std::ranges::count_if(edges_, is_cut) != 1) return std::nullopt;
  return static_cast<int>(std::ranges::find_if(edges_, is_cut) - edges_.begin());
}

}  // namespace tpload
