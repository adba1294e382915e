#include "core/row_shuffle.h"

namespace tpload {
namespace {

/// Every `step`-th row from `first` on, under the coordinates of `box`.
View spaced_rows(const View& view, const Box& box, int64_t first, int64_t step) {
  View rows = view.narrowed({box.origin.with(0, first), box.shape}).moved_to(box.origin);
  rows.strides[0] *= step;
  return rows;
}

}  // namespace

void for_each_unshuffled(const View& source, RowShuffle shuffle, const Memory& memory,
                         const std::function<void(const View& from, const Memory& to)>& visit) {
  const Box& wanted = memory.view.box;
  if (!shuffle) return visit(source.narrowed(wanted), memory);
  const Range rows = wanted.along(0);
  const int64_t half = shuffle.head_rows / 2;
  const bool from_pairs = shuffle.stored == RowShuffle::Stored::in_pairs;
  const int64_t first_head =
      source.box.origin[0] + round_down(rows.begin - source.box.origin[0], shuffle.head_rows);
  for (int64_t head = first_head; head < rows.end; head += shuffle.head_rows) {
    for (const int64_t side : {0, 1}) {
      // Turn j of this side is row 2j + side in pairs, and row side * half + j in halves.
      const auto turns_before = [&](int64_t row) {
        return std::clamp<int64_t>(
            from_pairs ? row - head - side * half : (row - head - side + 1) / 2, 0, half);
      };
      const Range turns{turns_before(rows.begin), turns_before(rows.end)};
      if (turns.size() == 0) continue;
      const Box box = wanted.with(0, turns);
      const int64_t in_pairs = head + 2 * turns.begin + side;
      const int64_t in_halves = head + side * half + turns.begin;
      const auto rows_of = [&](const View& view, bool paired) {
        return spaced_rows(view, box, paired ? in_pairs : in_halves, paired ? 2 : 1);
      };
      visit(rows_of(source, from_pairs), {memory.base, rows_of(memory.view, !from_pairs)});
    }
  }
}

}  // namespace tpload
