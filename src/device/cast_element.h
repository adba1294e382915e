#pragma once

#include <bit>
#include <type_traits>

#include "core/dtype.h"

// One value's cast, to the bits of `torch.Tensor.to`. It leaves nothing to a processor's own
// habits, not even a NaN's payload, so a GPU and the host give the same.

// Marks a function that the GPU's kernel and the host both run.
#ifdef __CUDACC__
#define TPLOAD_HOST_AND_GPU __host__ __device__
#else
#define TPLOAD_HOST_AND_GPU
#endif

namespace tpload {

template <DType Type>
using BitsOf =
    std::conditional_t<width(Type) == 2, std::uint16_t,
                       std::conditional_t<width(Type) == 4, std::uint32_t, std::uint64_t>>;

namespace fp32 {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

inline constexpr uint32_t kSign = 0x80000000;
inline constexpr uint32_t kMagnitude = 0x7fffffff;
inline constexpr uint32_t kInfinity = 0x7f800000;
inline constexpr uint32_t kQuiet = 0x400000;
inline constexpr uint32_t kFraction = 0x7fffff;
inline constexpr uint64_t kDoubleInfinity = 0x7ff0000000000000;

/// The least magnitude that rounds to infinity in a narrower dtype.
TPLOAD_HOST_AND_GPU constexpr uint32_t overflow_bits(DType to) {
  return to == DType::float16 ? 0x477ff000 : to == DType::bfloat16 ? 0x7f7f8000 : kInfinity;
}

/// NaN payloads are not kept. These are the ones that torch's vector kernels give.
TPLOAD_HOST_AND_GPU constexpr uint16_t bfloat16_nan(DType from) {
  return from == DType::float32 ? 0xffff : 0x7fc0;
}

TPLOAD_HOST_AND_GPU inline uint32_t shift_to_nearest_even(uint32_t value, uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1U)) >> shift;
}

TPLOAD_HOST_AND_GPU inline uint32_t from_half(uint32_t half) {
  const uint32_t sign = (half & 0x8000U) << 16U;
  const uint32_t rest = half & 0x7fffU;
  if (rest >= 0x7c00) return sign | kInfinity | rest << 13U | (rest > 0x7c00 ? kQuiet : 0U);
  if (rest < 0x400) return sign | std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return sign | ((rest << 13U) + (112U << 23U));
}

TPLOAD_HOST_AND_GPU inline uint16_t to_half(uint32_t bits) {
  const uint32_t magnitude = bits & kMagnitude;
  const uint32_t exponent = magnitude >> 23U;
  uint32_t half = 0;
  if (magnitude > kInfinity) {
    half = 0x7e00U | (magnitude >> 13U & 0x3ffU);
  } else if (magnitude >= overflow_bits(DType::float16)) {
    half = 0x7c00;
  } else if (exponent > 112) {
    half = shift_to_nearest_even(magnitude - (112U << 23U), 13);
  } else if (exponent > 100) {
    half = shift_to_nearest_even((magnitude & kFraction) | 0x800000U, 126 - exponent);
  }
  return static_cast<uint16_t>((bits >> 16U & 0x8000U) | half);
}

/// Rounding to odd makes a second rounding, to 16 bits, give what a single one would.
TPLOAD_HOST_AND_GPU inline uint32_t from_double(uint64_t wide, bool to_odd) {
  const auto sign = static_cast<uint32_t>(wide >> 32U) & kSign;
  const uint64_t magnitude = wide << 1U >> 1U;
  if (magnitude > kDoubleInfinity)
    return sign | kInfinity | kQuiet | (static_cast<uint32_t>(wide >> 29U) & kFraction);
  const auto value = std::bit_cast<double>(magnitude);
  const auto nearest = static_cast<float>(value);
  const auto bits = std::bit_cast<uint32_t>(nearest);
  if (!to_odd || nearest == value) return sign | bits;
  return sign | (nearest > value ? bits - 1 : bits) | 1U;
}

TPLOAD_HOST_AND_GPU inline uint64_t to_double(uint32_t bits) {
  if ((bits & kMagnitude) <= kInfinity)
    return std::bit_cast<uint64_t>(static_cast<double>(std::bit_cast<float>(bits)));
  return uint64_t{bits & kSign} << 32U | kDoubleInfinity |
         uint64_t{(bits & kFraction) | kQuiet} << 29U;
}

}  // namespace fp32

/// Clears `finite` if a finite value becomes infinite. `rounds_once` is `fp64_rounds_once()`.
template <DType From, DType To>
TPLOAD_HOST_AND_GPU BitsOf<To> cast_element(BitsOf<From> value, bool rounds_once, bool& finite) {
  std::uint32_t bits = 0;
  bool was_finite = true;
  if constexpr (From == DType::float64) {
    was_finite = (value & fp32::kDoubleInfinity) != fp32::kDoubleInfinity;
    bits = fp32::from_double(value, rounds_once && To != DType::float32);
  } else {
    bits = From == DType::float32    ? value
           : From == DType::bfloat16 ? std::uint32_t{value} << 16U
                                     : fp32::from_half(value);
    was_finite = (bits & fp32::kMagnitude) < fp32::kInfinity;
  }
  finite &= !was_finite || (bits & fp32::kMagnitude) < fp32::overflow_bits(To);
  if constexpr (To == DType::float64) {
    return fp32::to_double(bits);
  } else if constexpr (To == DType::float32) {
    return bits;
  } else if constexpr (To == DType::float16) {
    return fp32::to_half(bits);
  } else {
    if ((bits & fp32::kMagnitude) > fp32::kInfinity) return fp32::bfloat16_nan(From);
    return static_cast<std::uint16_t>(fp32::shift_to_nearest_even(bits, 16));
  }
}

template <DType Value>
using DTypeConstant = std::integral_constant<DType, Value>;

/// Calls `visit` with a castable dtype as a constant.
template <class Visit>
TPLOAD_HOST_AND_GPU bool with_castable(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float16:
      return visit(DTypeConstant<DType::float16>());
    case DType::bfloat16:
      return visit(DTypeConstant<DType::bfloat16>());
    case DType::float32:
      return visit(DTypeConstant<DType::float32>());
    default:
      return visit(DTypeConstant<DType::float64>());
  }
}

}  // namespace tpload
