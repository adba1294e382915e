#include "planning/rate.h"

#include <array>
#include <iomanip>

#include "core/errors.h"

namespace tpload {
namespace {

struct Factor {
  std::string_view text;
  double value;
};

constexpr std::array<Factor, 4> kRateUnits{
    {{"B/s", 1}, {"bit/s", 0.125}, {"b/s", 0.125}, {"bps", 0.125}}};

constexpr std::array<Factor, 5> kDecimalPrefixes{
    {{"", 1}, {"K", 1e3}, {"M", 1e6}, {"G", 1e9}, {"T", 1e12}}};

constexpr std::array<Factor, 5> kOtherPrefixes{
    {{"k", 1e3}, {"Ki", 0x1p10}, {"Mi", 0x1p20}, {"Gi", 0x1p30}, {"Ti", 0x1p40}}};

/// Takes the factor that `text` ends with off it, if there is one.
template <class Factors>
std::optional<double> take_factor(std::string_view& text, const Factors& factors) {
  for (const Factor& factor : factors) {
    if (factor.text.empty() || !text.ends_with(factor.text)) continue;
    text.remove_suffix(factor.text.size());
    return factor.value;
  }
  return std::nullopt;
}

}  // namespace

double parse_rate(std::string_view text) {
  constexpr double kFastest = 1e18;
  std::string_view rest = text;
  const std::optional<double> unit = take_factor(rest, kRateUnits);
  std::optional<double> prefix = take_factor(rest, kDecimalPrefixes);
  if (!prefix) prefix = take_factor(rest, kOtherPrefixes);
  while (rest.ends_with(' ')) rest.remove_suffix(1);
  const double rate = parse_number(rest).value_or(0) * prefix.value_or(1) * unit.value_or(0);
  if (rate >= 1 && rate <= kFastest) return rate;
  throw refusal(in_quotes(text), " is not a rate; give a positive number with a unit, as in ",
                "25GB/s, 800MiB/s or 400Gbit/s");
}

std::string format_rate(double bytes_per_second) {
  Factor prefix = kDecimalPrefixes.front();
  for (const Factor& next : kDecimalPrefixes) {
    if (bytes_per_second >= next.value) prefix = next;
  }
  return cat(std::setprecision(4), bytes_per_second / prefix.value, ' ', prefix.text, "B/s");
}

}  // namespace tpload
