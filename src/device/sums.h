#pragma once

#include "core/arithmetic.h"

// Arithmetic in fp32 on the host. An element's result never depends on where it lies in a call, so
// any way of cutting a tensor gives the same bits.

namespace tpload {

/// Rows of adjacent values.
template <class Value>
struct Matrix {
  Value* data = nullptr;
  int64_t stride = 0;  ///< In elements.

  Value* row(int64_t index) const { return data + index * stride; }
  Matrix from(int64_t first_row, int64_t column) const { return {row(first_row) + column, stride}; }
};

/// `sums[i][j] += scale * (down[0][i] * across[0][j] + down[1][i] * across[1][j] + ...)`.
struct OuterProducts {
  Matrix<const float> down;
  Matrix<const float> across;
  int64_t layers = 0;
  float scale = 1;
  Matrix<float> sums;
  int64_t rows = 0;
  int64_t columns = 0;
};

void add_outer_products(const OuterProducts& work);

/// `sums[i] += scale * values[i]`.
void add_scaled(const float* values, float scale, int64_t count, float* sums);

}  // namespace tpload
