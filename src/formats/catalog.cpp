#include "formats/catalog.h"

#include <set>

#include "formats/limits.h"

namespace tpload {
namespace {

/// Sweeping along this axis leaves the fewest boxes to compare with each other.
int most_divided_axis(const std::vector<Box>& boxes) {
  int best = 0;
  std::size_t most_cuts = 0;
  for (int axis = 0; axis < boxes.front().ndim(); ++axis) {
    std::set<int64_t> cuts;
    for (const Box& box : boxes) cuts.insert(box.origin[axis]);
    if (cuts.size() > most_cuts) best = axis;
    most_cuts = std::max(most_cuts, cuts.size());
  }
  return best;
}

void check_apart(std::vector<Box>& boxes) {
  // A grid needs half its second-longest side; only contrived parts need more.
  constexpr int64_t kComparisonsPerBox = 512;
  int64_t comparisons_left = kComparisonsPerBox * std::ssize(boxes);
  const int axis = most_divided_axis(boxes);
  std::ranges::sort(boxes, {}, [&](const Box& box) { return box.origin[axis]; });
  for (auto a = boxes.begin(); a != boxes.end(); ++a) {
    for (auto b = a + 1; b != boxes.end() && b->origin[axis] < a->along(axis).end; ++b) {
      if (intersect(*a, *b)) {
        throw failure("its parts ", *a, " and ", *b, " overlap; the checkpoint is damaged");
      }
      if (--comparisons_left < 0) throw over_limit(2 * kComparisonsPerBox, "parts side by side");
    }
  }
}

}  // namespace

int64_t Piece::stored_width() const {
  int64_t bytes = terms.empty() ? width(view.dtype) : 0;
  for (const Piece& term : terms) bytes += width(term.view.dtype);
  return bytes;
}

std::optional<Piece> moved_with_terms(const Piece& piece, const PieceMove& move) {
  std::optional<Piece> moved = move(piece);
  if (!moved || (piece.terms.empty() && piece.products.empty())) return moved;
  Piece sum{piece.file, View::dense(moved->view.box, piece.view.dtype, piece.view.offset)};
  for (const Piece& term : piece.terms)
    sum.terms.emplace_back(move(term).value()).scale = term.scale;
  sum.products = piece.products;
  for (Product& product : sum.products) {
    for (ProductFactor* factor : {&product.left, &product.right})
      factor->first_layer = move(factor->first_layer).value();
  }
  return sum;
}

void check_tiling(const Dims& shape, std::vector<Box> boxes) {
  int64_t covered = 0;
  for (const Box& box : boxes) {
    if (!Box::whole(shape).contains(box)) {
      throw failure("a part of shape ", box.shape, " at ", box.origin, " lies outside the shape ",
                    shape, "; the checkpoint is damaged");
    }
    covered = checked_add(covered, box.elements());
  }
  if (covered != shape.product()) {
    throw failure("its parts hold ", covered, " elements, but the shape ", shape, " has ",
                  shape.product(), "; a file is missing, or comes from another checkpoint");
  }
  std::erase_if(boxes, [](const Box& box) { return box.elements() == 0; });
  if (boxes.size() > 1) check_apart(boxes);
}

}  // namespace tpload
