#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"

namespace tpload {

/// The numbers in `name`, if it matches a pattern in which '#' stands for a run of digits.
std::optional<std::vector<int64_t>> match_numbers(std::string_view pattern, std::string_view name);

/// The same test, where the rest of the pattern is a shell's: '*' stands for any text.
bool matches_pattern(std::string_view pattern, std::string_view name);

/// File names that differ only in one number.
struct Series {
  std::string before;
  std::string after;
  std::vector<std::string> names;  ///< By number.

  int64_t number(std::size_t index) const;

  /// The first number in `after`, as the 4 of "-of-04".
  std::optional<int64_t> stated_count() const;

  /// Throws unless the numbers are those of `expected`, once each.
  void check_complete(const std::string& folder, Range expected) const;
};

/// Groups the names that match a pattern, in which '@' stands for the number that runs.
std::vector<Series> find_series(const std::vector<std::string>& names, std::string_view pattern);

std::string zero_padded(int64_t number, std::size_t digits);

}  // namespace tpload
