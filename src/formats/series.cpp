#include "formats/series.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "store/storage.h"

namespace tpload {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::size_t kMostDigits = 9;

/// Takes a run of digits off the front, unless it is too long to count files.
std::optional<int64_t> take_number(std::string_view& text) {
  const std::size_t length = std::min(text.find_first_not_of(kDigits), text.size());
  const auto number = length > kMostDigits ? std::nullopt : parse_integer(text.substr(0, length));
  text.remove_prefix(length);
  return number;
}

}  // namespace

std::optional<std::vector<int64_t>> match_numbers(std::string_view pattern, std::string_view name) {
  std::vector<int64_t> numbers;
  for (const char expected : pattern) {
    if (expected == '#') {
      const auto number = take_number(name);
      if (!number) return std::nullopt;
      numbers.push_back(*number);
    } else if (name.starts_with(expected)) {
      name.remove_prefix(1);
    } else {
      return std::nullopt;
    }
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
}

bool matches_pattern(std::string_view pattern, std::string_view name) {
  std::string glob;
  for (const char next : pattern) {
    if (next == '#') {
      glob += "[[:digit:]]";
      for (std::size_t i = 1; i < kMostDigits; ++i) glob += "?([[:digit:]])";
    } else {
      glob += next;
    }
  }
  return fnmatch(glob.c_str(), std::string(name).c_str(), FNM_EXTMATCH) == 0;
}

int64_t Series::number(std::size_t index) const {
  std::string_view rest = std::string_view(names[index]).substr(before.size());
  return take_number(rest).value_or(0);
}

std::optional<int64_t> Series::stated_count() const {
  std::string_view rest = after;
  rest.remove_prefix(std::min(rest.find_first_of(kDigits), rest.size()));
  return take_number(rest);
}

void Series::check_complete(const std::string& folder, Range expected) const {
  const auto shown = [&](const std::string& name) { return printable(path_join(folder, name)); };
  int64_t next = expected.begin;
  for (std::size_t i = 0; i < names.size() && number(i) <= next; ++i, ++next) {
    if (i > 0 && number(i) < next) {
      throw failure(shown(names[i]), " and ", printable(names[i - 1]), " are both number ",
                    number(i), "; remove one");
    }
  }
  if (next < expected.end) {
    const std::size_t digits = names.front().size() - before.size() - after.size();
    const bool padded = names.front()[before.size()] == '0';
    throw failure(shown(before + zero_padded(next, padded ? digits : 1) + after),
                  ": is missing, though ", printable(names.back()),
                  " is there; copy or download it again");
  }
  if (number(names.size() - 1) >= expected.end) {
    throw failure(shown(names.back()), ": lies past the last of ", expected.size(),
                  " files; it belongs to another checkpoint, so remove it");
  }
}

std::vector<Series> find_series(const std::vector<std::string>& names, std::string_view pattern) {
  const std::string_view head = pattern.substr(0, pattern.find('@'));
  const std::string_view tail = pattern.substr(head.size() + 1);
  std::vector<Series> all;
  std::map<std::pair<std::string_view, std::string_view>, std::size_t> place;
  for (const std::string_view name : names) {
    if (name.starts_with('.')) continue;
    for (std::size_t at = name.find_first_of(kDigits); at != std::string_view::npos;) {
      const std::string_view before = name.substr(0, at);
      std::string_view after = name.substr(at);
      if (take_number(after) && matches_pattern(tail, after) && matches_pattern(head, before)) {
        const auto [known, fresh] = place.try_emplace({before, after}, all.size());
        if (fresh) all.push_back({std::string(before), std::string(after)});
        all[known->second].names.emplace_back(name);
        break;
      }
      at = name.find_first_of(kDigits, name.size() - after.size());
    }
  }
  for (Series& series : all) std::ranges::sort(series.names, natural_less);
  return all;
}

std::string zero_padded(int64_t number, std::size_t digits) {
  std::string text = std::to_string(number);
  return text.insert(0, digits - std::min(digits, text.size()), '0');
}

}  // namespace tpload
