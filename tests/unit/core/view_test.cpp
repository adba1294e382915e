#include "core/view.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "core/row_shuffle.h"
#include "device/copy.h"
#include "formats/catalog.h"

namespace tpload {

TEST(View, WindowsTileAnyStridedViewWithinTheLimit) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    View view{.dtype = DType::int16};
    for (unsigned axes = random() % 4; axes > 0; --axes) {
      view.box.origin.push_back(0);
      view.box.shape.push_back(1 + static_cast<int64_t>(random() % 7));
      view.strides.push_back(2 * static_cast<int64_t>(random() % 30));
    }
    const int64_t limit = 2 + static_cast<int64_t>(random() % 200);
    std::vector<Box> boxes;
    for_each_window(view, limit, [&](const View& window) {
      EXPECT_LE(std::max(window.bytes(), window.span()), limit);
      EXPECT_EQ(window, view.narrowed(window.box));
      boxes.push_back(window.box);
    });
    EXPECT_NO_THROW(check_tiling(view.box.shape, boxes)) << view.box;
  }
}

TEST(View, TilingRejectsHolesOverlapsAndStrays) {
  const Box top{{0, 0}, {2, 4}};
  EXPECT_NO_THROW(check_tiling({4, 4}, {top, {{2, 0}, {2, 4}}}));
  EXPECT_THROW(check_tiling({4, 4}, {top}), Error);
  EXPECT_THROW(check_tiling({4, 4}, {top, {{1, 0}, {2, 4}}}), Error);
  EXPECT_THROW(check_tiling({4, 4}, {top, {{3, 0}, {2, 4}}}), Error);
}

TEST(RowShuffle, AnyRunOfRowsGetsItsOwn) {
  using Rows = std::vector<std::int32_t>;
  Rows stored(12);
  std::iota(stored.begin(), stored.end(), 0);
  const View source = View::dense({{5}, {12}}, DType::int32);
  const std::vector<std::pair<RowShuffle::Stored, Rows>> orders{
      {RowShuffle::Stored::in_pairs, {0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11}},
      {RowShuffle::Stored::in_halves, {0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11}}};
  for (const auto& [order, expected] : orders) {
    for (int begin = 0; begin < 12; ++begin) {
      for (int end = begin + 1; end <= 12; ++end) {
        Rows rows(end - begin, -1);
        const Memory memory{reinterpret_cast<std::byte*>(rows.data()),
                            View::dense({{5 + begin}, {end - begin}}, DType::int32)};
        for_each_unshuffled(source, {order, 6}, memory, [&](const View& from, const Memory& to) {
          copy_elements({reinterpret_cast<std::byte*>(stored.data()), from}, to);
        });
        EXPECT_EQ(rows, Rows(expected.begin() + begin, expected.begin() + end));
      }
    }
  }
}

}  // namespace tpload
