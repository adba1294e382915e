#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace tpload {

/// Empty if the variable is unset or blank.
inline std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace tpload
