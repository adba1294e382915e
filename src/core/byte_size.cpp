#include "core/byte_size.h"

#include <array>
#include <cctype>

#include "core/errors.h"

namespace tpload {
namespace {

std::string_view trimmed(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

struct Unit {
  std::string_view suffix;
  double bytes;
};

constexpr std::array<Unit, 6> kUnits{
    {{"KIB", 0x1p10}, {"MIB", 0x1p20}, {"GIB", 0x1p30}, {"KB", 1e3}, {"MB", 1e6}, {"GB", 1e9}}};

}  // namespace

int64_t parse_byte_size(std::string_view text) {
  constexpr int64_t kLargest = int64_t{1} << 56;
  text = trimmed(text);
  if (const auto bytes = parse_integer(text); bytes && *bytes >= 0 && *bytes <= kLargest) {
    return *bytes;
  }
  std::string upper(text);
  for (char& c : upper) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  for (const Unit& unit : kUnits) {
    if (!upper.ends_with(unit.suffix)) continue;
    const auto count = parse_number(trimmed(text.substr(0, text.size() - unit.suffix.size())));
    if (!count || *count < 0 || *count * unit.bytes > static_cast<double>(kLargest)) break;
    const bool bits = unit.suffix.size() == 2 && text.ends_with('b');
    return static_cast<int64_t>(*count * unit.bytes) / (bits ? 8 : 1);
  }
  throw refusal(in_quotes(text), " is not a size; give bytes, or a number with KiB, MiB, GiB, ",
                "KB, MB or GB");
}

std::string format_byte_size(int64_t bytes) {
  if (bytes < kKiB) return cat(bytes, " B");
  auto value = static_cast<double>(bytes);
  const char* unit = "";
  for (const char* next : {"KiB", "MiB", "GiB", "TiB"}) {
    if (value < 1024) break;
    value /= 1024;
    unit = next;
  }
  return cat(fixed_point(value, value < 10 ? 2 : 1), ' ', unit);
}

}  // namespace tpload
