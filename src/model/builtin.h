#pragma once

#include <map>
#include <string_view>
#include <vector>

namespace tpload {

struct BuiltinArchitecture {
  std::string_view name;
  std::string_view json;
};

/// The architecture files in configs/, as they were at build time.
const std::vector<BuiltinArchitecture>& builtin_architectures();

/// The texts of the files in configs/settings/, by name.
const std::map<std::string_view, std::string_view>& builtin_settings_tables();

}  // namespace tpload
