#pragma once

#include <optional>
#include <regex>
#include <string>

namespace tpload {

/// A pattern that was written for Python's `re`. Empty if it needs more than ECMAScript shares
/// with that.
std::optional<std::regex> python_regex(const std::string& pattern);

}  // namespace tpload
