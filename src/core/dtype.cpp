#include "core/dtype.h"

#include <ostream>

namespace tpload {
namespace {

std::optional<DType> find_dtype(std::string_view DTypeInfo::*column, std::string_view name) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].*column == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace

std::optional<DType> dtype_from_name(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  if (name == "fp16" || name == "half") return DType::float16;
  if (name == "bf16") return DType::bfloat16;
  if (name == "fp32" || name == "float") return DType::float32;
  if (name == "fp64" || name == "double") return DType::float64;
  return find_dtype(&DTypeInfo::name, name);
}

std::optional<DType> dtype_from_safetensors(std::string_view name) {
  return find_dtype(&DTypeInfo::safetensors_name, name);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << info(dtype).name; }

}  // namespace tpload
