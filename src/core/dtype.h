#pragma once

#include <array>
#include <iosfwd>
#include <optional>
#include <string_view>

#include "core/arithmetic.h"

namespace tpload {

enum class DType : std::uint8_t {
  boolean,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  uint64,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< Two values in a byte; as in torch, the byte is the element.
};

struct DTypeInfo {
  std::string_view name;  ///< torch's.
  std::string_view safetensors_name;
  int64_t width;
};

/// In the order of DType.
inline constexpr std::array<DTypeInfo, 20> kDTypes{{
    {"bool", "BOOL", 1},
    {"uint8", "U8", 1},
    {"int8", "I8", 1},
    {"uint16", "U16", 2},
    {"int16", "I16", 2},
    {"uint32", "U32", 4},
    {"int32", "I32", 4},
    {"uint64", "U64", 8},
    {"int64", "I64", 8},
    {"float16", "F16", 2},
    {"bfloat16", "BF16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"complex64", "C64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float4_e2m1fn_x2", "F4", 1},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }
constexpr int64_t width(DType dtype) { return info(dtype).width; }

/// Only these are ever cast: fp8 and packed values mean nothing without their scales.
constexpr bool is_castable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

/// Takes torch's names, with or without "torch.", and fp16, bf16, fp32, fp64, half, float, double.
std::optional<DType> dtype_from_name(std::string_view name);
std::optional<DType> dtype_from_safetensors(std::string_view name);

std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace tpload
