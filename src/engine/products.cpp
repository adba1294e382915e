#include "engine/products.h"

#include <utility>

namespace tpload {
namespace {

/// One direction of the matrix that a chunk holds, and the factor that varies along it.
struct Side {
  const ProductFactor* factor = nullptr;
  int axis = -1;  ///< None if the matrix is a single row or column.

  Range within(const Box& box) const { return axis < 0 ? Range{0, 1} : box.along(axis); }
  bool is_followed_by(const ProductFactor& other) const {
    return axis >= 0 && other.first_layer.view.strides[axis] != 0;
  }
};

/// Down and across. A layout may have transposed the product, or added axes of length 1.
std::pair<Side, Side> sides_of(const Product& product) {
  Side down{&product.left};
  Side across{&product.right};
  const Box& box = product.left.first_layer.view.box;
  for (int axis = 0; axis < box.ndim(); ++axis) {
    if (box.shape[axis] > 1) down.axis = std::exchange(across.axis, axis);
  }
  if (down.is_followed_by(product.right) || across.is_followed_by(product.left))
    std::swap(down.factor, across.factor);
  return {down, across};
}

void read_panel(const Side& side, int64_t layers, Range positions, Matrix<float> values,
                const Gather& gather) {
  constexpr int64_t kWidth = width(DType::float32);
  Piece all_layers = side.factor->first_layer;
  View& stored = all_layers.view;
  View panel{stored.box, 0, Dims::zeros(stored.box.ndim()), DType::float32};
  for (int axis = 0; axis < panel.box.ndim(); ++axis) panel.box.shape[axis] = 1;
  if (side.axis >= 0) {
    panel.box = panel.box.with(side.axis, positions);
    panel.strides[side.axis] = kWidth;
  }
  // The layers become axis 0, so that a copy runs along the panel's rows; but a shuffle needs that
  // axis for itself.
  const bool layers_last = all_layers.shuffle && side.axis == 0;
  if (!layers_last) all_layers.shuffle = {};
  const auto add_axis = [&](Dims& dims, int64_t value) {
    Dims longer;
    if (!layers_last) longer.push_back(value);
    for (const int64_t each : dims) longer.push_back(each);
    if (layers_last) longer.push_back(value);
    dims = longer;
  };
  for (View* view : {&stored, &panel}) {
    add_axis(view->box.origin, 0);
    add_axis(view->box.shape, layers);
  }
  add_axis(stored.strides, side.factor->layer_stride);
  add_axis(panel.strides, values.stride * kWidth);
  gather(all_layers, {reinterpret_cast<std::byte*>(values.data), panel});
}

}  // namespace

void add_product(const Product& product, const Box& chunk, const Memory& window, FactorCache& cache,
                 const Gather& gather) {
  const int64_t widest = cache.widest_panel(product.layers);
  // Visits the window's part of each panel: the values, and their positions within the window.
  const auto for_each_panel = [&](const Side& side, const auto& visit) {
    const Range all = side.within(chunk);
    const Range wanted = side.within(window.view.box);
    for (int64_t begin = all.begin + round_down(wanted.begin - all.begin, widest);
         begin < wanted.end; begin += widest) {
      const Range held{begin, std::min(begin + widest, all.end)};
      const auto panel = cache.panel(*side.factor, product.layers, held, [&](Matrix<float> values) {
        read_panel(side, product.layers, held, values, gather);
      });
      const int64_t first = std::max(held.begin, wanted.begin);
      visit(panel->values().from(0, first - held.begin),
            Range{first - wanted.begin, std::min(held.end, wanted.end) - wanted.begin});
    }
  };
  const std::pair<Side, Side> sides = sides_of(product);
  const Matrix<float> sums{reinterpret_cast<float*>(window.data()),
                           sides.second.within(window.view.box).size()};
  for_each_panel(sides.first, [&](Matrix<const float> down, Range rows) {
    for_each_panel(sides.second, [&](Matrix<const float> across, Range columns) {
      add_outer_products({down, across, product.layers, product.scale,
                          sums.from(rows.begin, columns.begin), rows.size(), columns.size()});
    });
  });
}

}  // namespace tpload
