#pragma once

#include <string_view>
#include <vector>

namespace tpload {

struct BuiltinArchitecture {
  std::string_view name;
  std::string_view json;
};

/// The architecture files in configs/, as they were at build time.
const std::vector<BuiltinArchitecture>& builtin_architectures();

}  // namespace tpload
