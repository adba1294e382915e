#pragma once

#include <c10/core/ScalarType.h>

#include <array>

#include "core/dtype.h"

namespace tpload {

/// Torch's name for a dtype. Only the libraries that link LibTorch include this.
constexpr c10::ScalarType scalar_type(DType dtype) {
  using enum c10::ScalarType;
  // In the order of DType.
  constexpr std::array kTypes{Bool,
                              Byte,
                              Char,
                              UInt16,
                              Short,
                              UInt32,
                              Int,
                              UInt64,
                              Long,
                              Half,
                              BFloat16,
                              Float,
                              Double,
                              ComplexFloat,
                              Float8_e4m3fn,
                              Float8_e4m3fnuz,
                              Float8_e5m2,
                              Float8_e5m2fnuz,
                              Float8_e8m0fnu,
                              Float4_e2m1fn_x2};
  static_assert(kTypes.size() == kDTypes.size());
  return kTypes[static_cast<std::size_t>(dtype)];
}

}  // namespace tpload
