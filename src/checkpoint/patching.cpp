#include "checkpoint/patching.h"

namespace tpload {
namespace {

Piece piece_within(Piece piece, const Box& box) {
  piece.view = piece.view.narrowed(box);
  if (!piece.terms.empty()) piece.view = View::dense(box, piece.view.dtype, piece.view.offset);
  return piece;
}

/// Afterwards each piece lies all inside the box, or all outside it.
void cut_along(const Box& box, std::vector<Piece>& pieces) {
  const std::size_t count = pieces.size();
  for (std::size_t i = 0; i < count; ++i) {
    Box rest = pieces[i].view.box;
    const auto inside = intersect(rest, box);
    if (!inside || *inside == rest) continue;
    for (int axis = 0; axis < rest.ndim(); ++axis) {
      const Range all = rest.along(axis);
      const Range kept = inside->along(axis);
      for (const Range outside : {Range{all.begin, kept.begin}, Range{kept.end, all.end}}) {
        if (outside.size() > 0) pieces.push_back(piece_within(pieces[i], rest.with(axis, outside)));
      }
      rest = rest.with(axis, kept);
    }
    pieces[i] = piece_within(pieces[i], rest);
  }
}

}  // namespace

bool overwrite_box(LogicalTensor& tensor, const Piece& patch) {
  cut_along(patch.view.box, tensor.pieces);
  const auto is_covered = [&](const Piece& piece) {
    return patch.view.box.contains(piece.view.box);
  };
  const bool had_products = std::ranges::any_of(tensor.pieces, [&](const Piece& piece) {
    return is_covered(piece) && !piece.products.empty();
  });
  std::erase_if(tensor.pieces, is_covered);
  tensor.pieces.push_back(patch);
  tensor.spare_copies.clear();
  return had_products;
}

void add_to_box(LogicalTensor& tensor, const Piece& addition) {
  cut_along(addition.view.box, tensor.pieces);
  for (Piece& piece : tensor.pieces) {
    if (!addition.view.box.contains(piece.view.box)) continue;
    if (piece.terms.empty()) {
      const View sum = View::dense(piece.view.box, DType::float32, piece.view.offset);
      piece = Piece{.file = piece.file, .view = sum, .terms = {piece}};
    }
    std::ranges::copy(addition.terms, std::back_inserter(piece.terms));
    std::ranges::copy(addition.products, std::back_inserter(piece.products));
  }
  tensor.spare_copies.clear();
}

}  // namespace tpload
