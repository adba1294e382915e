#include "operations/plan/estimate.h"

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

std::array<int64_t, kResources> bytes_by_resource(const std::vector<NodeTraffic>& nodes,
                                                  int64_t most_uploaded = 0) {
  int64_t node_read = 0;
  int64_t total_read = 0;
  int64_t link = 0;
  for (const auto& [read, sent, received] : nodes) {
    node_read = std::max(node_read, read);
    total_read += read;
    link = std::max({link, sent, received});
  }
  return {node_read, total_read, link, most_uploaded};
}

double longest_time(const std::array<int64_t, kResources>& bytes, const Rates& rates) {
  double longest = 0;
  for (std::size_t i = 0; i < kResources; ++i) {
    if (rates[i]) longest = std::max(longest, static_cast<double>(bytes[i]) / *rates[i]);
  }
  return longest;
}

void add_time_of(const std::vector<NodeTraffic>& nodes, const Rates& rates,
                 std::optional<double>& seconds) {
  if (!nodes.empty()) seconds = seconds.value_or(0) + longest_time(bytes_by_resource(nodes), rates);
}

}  // namespace

const char* resource_name(Resource resource) {
  constexpr std::array<const char*, kResources> kNames{"node_read", "total_read", "link", "upload"};
  return kNames[static_cast<std::size_t>(resource)];
}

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

std::optional<double> Limit::seconds() const {
  return rate ? std::optional(static_cast<double>(bytes) / *rate) : std::nullopt;
}

Estimate estimate_load(const std::vector<Traffic>& passes, const Rates& rates) {
  Estimate estimate;
  for (std::size_t i = 0; i < kResources; ++i) {
    estimate.limits[i] = {static_cast<Resource>(i), 0, rates[i]};
  }
  double seconds = 0;
  for (const Traffic& pass : passes) {
    const auto bytes = bytes_by_resource(pass.nodes, pass.most_uploaded);
    for (std::size_t i = 0; i < kResources; ++i) estimate.limits[i].bytes += bytes[i];
    seconds += longest_time(bytes, rates);
    add_time_of(pass.exchanged, rates, estimate.exchange_seconds);
    add_time_of(pass.relayed, rates, estimate.relay_seconds);
    add_traffic(pass.nodes, estimate.nodes);
  }
  if (seconds > 0) {
    estimate.seconds = seconds;
    estimate.bottleneck = std::ranges::max(estimate.limits, {}, &Limit::seconds).resource;
  }
  return estimate;
}

}  // namespace tpload
