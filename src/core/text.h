#pragma once

#include <cstddef>
#include <cstdint>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace tpload {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// "a, b, c and 4 more": shows at most `limit` items.
template <class Items>
std::string join(const Items& items, std::string_view separator = ", ",
                 std::size_t limit = SIZE_MAX) {
  std::string text;
  std::size_t shown = 0;
  for (const auto& item : items) {
    if (shown == limit) return cat(text, " and ", std::size(items) - limit, " more");
    text += cat(shown++ == 0 ? "" : separator, item);
  }
  return text;
}

/// Escapes control characters and invalid UTF-8, so that a file's text cannot drive a terminal.
/// It leaves out the secrets of a URL.
std::string printable(std::string_view text);

/// `printable`, in single quotes and cut to a readable length.
std::string in_quotes(std::string_view text);

/// "1 tensor", "2 tensors".
std::string counted(std::int64_t count, std::string_view noun);

std::string fixed_point(double value, int decimals);

std::vector<std::string> split_text(std::string_view text, char separator);

/// Empty unless all of `text` is a decimal integer.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// Empty unless all of `text` is a finite number.
std::optional<double> parse_number(std::string_view text);

/// Orders runs of digits by value, so that "part-2" comes before "part-10".
bool natural_less(std::string_view a, std::string_view b);

/// "; did you mean 'a' or 'b'?" for the candidates nearest to `word`; empty if there are none.
std::string suggest(std::string_view word, std::vector<std::string> candidates);

}  // namespace tpload
