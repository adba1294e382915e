#include "device/sums.h"

// Highway compiles this file once for each target. These are the ones that fuse a multiply with an
// add, and so agree with each other, and the portable ones.
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "device/sums.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tpload::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// A block's totals stay in registers through all the layers.
template <int Rows, int Vectors, class Tag>
HWY_INLINE void add_block(Tag tag, const OuterProducts& work, int64_t row, int64_t column) {
  constexpr int64_t kLanes = hn::MaxLanes(Tag());
  hn::Vec<Tag> totals[Rows * Vectors];
#pragma GCC unroll 16
  for (auto& total : totals) total = hn::Zero(tag);
  for (int64_t layer = 0; layer < work.layers; ++layer) {
    const float* down = work.down.row(layer) + row;
    const float* across = work.across.row(layer) + column;
    // The layers are more streams than the processor's own prefetching follows.
    __builtin_prefetch(across + 48);
    __builtin_prefetch(across + 64);
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Vectors; ++i) {
      totals[i] = hn::MulAdd(hn::Set(tag, down[i / Vectors]),
                             hn::LoadU(tag, across + i % Vectors * kLanes), totals[i]);
    }
  }
  const auto scale = hn::Set(tag, work.scale);
  const Matrix<float> block = work.sums.from(row, column);
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Vectors; ++i) {
    float* sums = block.row(i / Vectors) + i % Vectors * kLanes;
    hn::StoreU(hn::Add(hn::LoadU(tag, sums), hn::Mul(totals[i], scale)), tag, sums);
  }
}

/// As many whole strips of columns as there are from `column` on. Returns where they end.
template <int Vectors, class Tag>
int64_t add_strips(Tag tag, const OuterProducts& work, int64_t column) {
  constexpr int kRows = 4;
  constexpr int64_t kWidth = Vectors * hn::MaxLanes(Tag());
  for (; column + kWidth <= work.columns; column += kWidth) {
    int64_t row = 0;
    for (; row + kRows <= work.rows; row += kRows)
      add_block<kRows, Vectors>(tag, work, row, column);
    for (; row < work.rows; ++row) add_block<1, Vectors>(tag, work, row, column);
  }
  return column;
}

void add_all_strips(const OuterProducts& work) {
  const hn::ScalableTag<float> whole;
  const int64_t past_wide = add_strips<3>(whole, work, 0);
  const int64_t past_narrow = add_strips<1>(whole, work, past_wide);
  add_strips<1>(hn::CappedTag<float, 1>(), work, past_narrow);
}

}  // namespace
}  // namespace tpload::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tpload {

HWY_EXPORT(add_all_strips);

void add_outer_products(const OuterProducts& work) { HWY_DYNAMIC_DISPATCH(add_all_strips)(work); }

void add_scaled(const float* values, float scale, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += scale * values[i];
}

}  // namespace tpload
#endif
