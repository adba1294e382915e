#pragma once

#include <array>
#include <optional>
#include <string>

#include "operations/plan/traffic.h"

namespace tpload {

/// What can hold a load up: one node's storage, all nodes' together, one node's link in one
/// direction, and one rank's copies to its GPU.
enum class Resource : std::uint8_t { node_read, total_read, link, upload };
inline constexpr std::size_t kResources = 4;

/// "node_read".
const char* resource_name(Resource resource);

/// Bytes per second, by resource. One with no rate holds nothing up.
using Rates = std::array<std::optional<double>, kResources>;

/// Bytes per second, from text such as "25GB/s" or "400Gbit/s". It refuses a bare number, and a
/// unit that leaves open whether it means bits or bytes.
double parse_rate(std::string_view text);

/// "50 GB/s".
std::string format_rate(double bytes_per_second);

struct Limit {
  Resource resource = Resource::node_read;
  int64_t bytes = 0;  ///< Through the busiest one of its kind.
  std::optional<double> rate;

  std::optional<double> seconds() const;
};

struct Estimate {
  /// Both are empty unless some bytes pass through a resource that has a rate.
  std::optional<double> seconds;
  std::optional<Resource> bottleneck;

  /// The least time for what cannot start before the ranks are connected: a team's exchange, with
  /// the reads that feed it; and then the relay. Each is empty if the load has none.
  std::optional<double> exchange_seconds;
  std::optional<double> relay_seconds;

  std::array<Limit, kResources> limits;
  std::vector<NodeTraffic> nodes;
};

/// The passes run one after another. Within one, reading, uploading and exchanging overlap, so it
/// takes as long as its busiest resource.
Estimate estimate_load(const std::vector<Traffic>& passes, const Rates& rates);

}  // namespace tpload
