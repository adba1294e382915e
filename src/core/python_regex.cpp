#include "core/python_regex.h"

namespace tpload {

std::optional<std::regex> python_regex(const std::string& pattern) {
  // libstdc++ compiles and matches a pattern by recursion.
  constexpr std::size_t kLongestPattern = 2000;
  if (pattern.size() > kLongestPattern) return std::nullopt;
  // It would take these two anchors for letters.
  if (pattern.find("\\A") != std::string::npos || pattern.find("\\Z") != std::string::npos)
    return std::nullopt;
  try {
    // Without backtracking, no pattern takes for ever.
    return std::regex(
        pattern, std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {
    return std::nullopt;
  }
}

}  // namespace tpload
