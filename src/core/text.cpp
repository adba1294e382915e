#include "core/text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <set>

#include "core/address.h"
#include "core/utf8.h"

namespace tpload {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Case makes no difference.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char from : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (lower(from) == lower(b[j - 1]) ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

/// Takes the leading digits off `text`, and returns them without their leading zeros.
std::string_view take_digits(std::string_view& text) {
  const std::size_t end = std::min(text.find_first_not_of("0123456789"), text.size());
  const std::size_t begin = std::min(text.find_first_not_of('0'), end);
  const std::string_view digits = text.substr(begin, end - begin);
  text.remove_prefix(end);
  return digits;
}

template <class Number>
std::optional<Number> parse_whole(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return value;
}

}  // namespace

std::string printable(std::string_view text) {
  const std::string shown = without_secrets(text);
  text = shown;
  std::string safe;
  while (!text.empty()) {
    const auto next = first_character(text);
    const std::size_t length = next && is_printable(next->code) ? next->length : 0;
    if (length > 0) {
      safe += text.substr(0, length);
    } else {
      const unsigned byte = static_cast<unsigned char>(text[0]);
      safe += cat("\\x", std::hex, std::setw(2), std::setfill('0'), byte);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return safe;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  const std::string shown = without_secrets(text);
  return cat('\'', printable(shown.substr(0, kLongest)), shown.size() > kLongest ? "...'" : "'");
}

std::string counted(std::int64_t count, std::string_view noun) {
  return cat(count, ' ', noun, count == 1 ? "" : "s");
}

std::string fixed_point(double value, int decimals) {
  return cat(std::fixed, std::setprecision(decimals), value);
}

std::vector<std::string> split_text(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (;;) {
    const std::size_t end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  return parse_whole<std::int64_t>(text);
}

std::optional<double> parse_number(std::string_view text) {
  const auto value = parse_whole<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

bool natural_less(std::string_view a, std::string_view b) {
  const bool tie_break = a < b;
  while (!a.empty() && !b.empty()) {
    if (is_digit(a[0]) && is_digit(b[0])) {
      const std::string_view left = take_digits(a);
      const std::string_view right = take_digits(b);
      if (left.size() != right.size()) return left.size() < right.size();
      if (left != right) return left < right;
    } else {
      if (a[0] != b[0]) return a[0] < b[0];
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.empty() && b.empty() ? tie_break : a.empty();
}

std::string suggest(std::string_view word, std::vector<std::string> candidates) {
  constexpr std::size_t kMostShown = 3;
  std::set<std::pair<std::size_t, std::string>> ranked;
  for (std::string& name : candidates) {
    const std::size_t distance = edit_distance(word.substr(0, 200), name);
    ranked.emplace(distance, std::move(name));
  }
  std::vector<std::string> nearest;
  for (const auto& [distance, name] : ranked) {
    if (nearest.size() == kMostShown || distance > ranked.begin()->first + 1) break;
    nearest.push_back(in_quotes(name));
  }
  return nearest.empty() ? "" : cat("; did you mean ", join(nearest, " or "), '?');
}

}  // namespace tpload
