#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/arithmetic.h"

// What is done to a JSON text before the parser spends time and memory on it.

namespace tpload {

inline constexpr int64_t kLongestJson = 64 * kMiB;
inline constexpr int64_t kMostJsonValues = 4'000'000;

/// Throws past the limits on nesting, on the number of values, and on the length of each.
void check_json_limits(std::string_view text, int64_t most_values);

/// The text as UTF-8. Empty unless it is UTF-16 with a byte-order mark, as Windows PowerShell
/// writes it.
std::optional<std::string> json_from_utf16(std::string_view text);

/// Empty unless `text` has Python's NaN or Infinity, which become null.
std::optional<std::string> json_with_nulls(std::string_view text);

/// Escapes the characters that JSON allows in a string, and that printable() does not.
std::string printable_json(std::string text);

}  // namespace tpload
