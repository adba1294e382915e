#include "checkpoint/layout.h"
#include "core/errors.h"

namespace tpload {
namespace {

Dims last_two_swapped(Dims dims) {
  std::swap(dims[dims.size() - 1], dims[dims.size() - 2]);
  return dims;
}

Dims with_first(int64_t first, const Dims& rest) {
  Dims dims{first};
  for (const int64_t value : rest) dims.push_back(value);
  return dims;
}

Dims unoriented(const LayoutTensor& tensor, const Dims& dims) {
  const Dims own = tensor.stacked ? without_first(dims) : dims;
  return tensor.transposed ? last_two_swapped(own) : own;
}

void require_whole_heads(const Piece& piece, const Box& part, int64_t head_rows,
                         int64_t first_head) {
  if (head_rows == 0 ||
      ((part.origin[0] - first_head) % head_rows == 0 && part.shape[0] % head_rows == 0))
    return;
  throw refusal("its stored part ", piece.view.box,
                " ends inside a head, whose rows the layout reorders; ",
                "first reshard it in its own layout");
}

/// `piece` over `box` alone, and with its rows in pairs or in halves as seen from the other order.
Piece cut_and_shuffled(const LayoutTensor& tensor, const Piece& piece, const Box& box,
                       RowShuffle::Stored order) {
  require_whole_heads(piece, box, piece.shuffle.head_rows, piece.view.box.origin[0]);
  require_whole_heads(piece, box, tensor.rotary_rows, 0);
  Piece cut{piece.file, piece.view.narrowed(box), piece.shuffle};
  // The two shuffles undo each other.
  if (tensor.rotary_rows > 0)
    cut.shuffle = piece.shuffle ? RowShuffle() : RowShuffle{order, tensor.rotary_rows};
  if (cut.shuffle && (tensor.transposed || tensor.stacked))
    throw refusal("its rows are reordered and also moved to another axis; go through --layout hf");
  return cut;
}

}  // namespace

Dims LayoutTensor::oriented(const Dims& dims, int64_t on_new_axis) const {
  const Dims turned = transposed ? last_two_swapped(dims) : dims;
  return stacked ? with_first(on_new_axis, turned) : turned;
}

std::optional<Piece> LayoutTensor::from_source(const Part& part, const Piece& piece) const {
  const auto common = intersect(piece.view.box, part.box);
  if (!common) return std::nullopt;
  Piece moved = cut_and_shuffled(*this, piece, *common, RowShuffle::Stored::in_halves);
  View& view = moved.view;
  view.box = {translated(oriented(common->origin, 0), oriented(part.box.origin, 0), part.at),
              oriented(common->shape, 1)};
  view.strides = oriented(view.strides, 0);
  return moved;
}

std::optional<Piece> LayoutTensor::to_source(const Part& part, const Piece& piece) const {
  const auto common = intersect(piece.view.box, {part.at, oriented(part.box.shape, 1)});
  if (!common) return std::nullopt;
  Piece moved = cut_and_shuffled(*this, piece, *common, RowShuffle::Stored::in_pairs);
  View& view = moved.view;
  view.box = {
      translated(unoriented(*this, common->origin), unoriented(*this, part.at), part.box.origin),
      unoriented(*this, common->shape)};
  view.strides = unoriented(*this, view.strides);
  return moved;
}

}  // namespace tpload
