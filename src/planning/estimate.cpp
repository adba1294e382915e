#include "planning/estimate.h"

namespace tpload {
namespace {

std::array<int64_t, kResources> bytes_by_resource(const Traffic& traffic) {
  int64_t node_read = 0;
  int64_t total_read = 0;
  int64_t link = 0;
  for (const auto& [read, sent, received] : traffic.nodes) {
    node_read = std::max(node_read, read);
    total_read += read;
    link = std::max({link, sent, received});
  }
  return {node_read, total_read, link, traffic.most_uploaded};
}

void add_traffic(const Traffic& pass, std::vector<NodeTraffic>& nodes) {
  nodes.resize(pass.nodes.size());
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    nodes[node].read += pass.nodes[node].read;
    nodes[node].sent += pass.nodes[node].sent;
    nodes[node].received += pass.nodes[node].received;
  }
}

}  // namespace

const char* resource_name(Resource resource) {
  constexpr std::array<const char*, kResources> kNames{"node_read", "total_read", "link", "upload"};
  return kNames[static_cast<std::size_t>(resource)];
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
    const std::array<int64_t, kResources> bytes = bytes_by_resource(pass);
    double longest = 0;
    for (std::size_t i = 0; i < kResources; ++i) {
      estimate.limits[i].bytes += bytes[i];
      if (rates[i]) longest = std::max(longest, static_cast<double>(bytes[i]) / *rates[i]);
    }
    seconds += longest;
    add_traffic(pass, estimate.nodes);
  }
  if (seconds > 0) {
    estimate.seconds = seconds;
    estimate.bottleneck = std::ranges::max(estimate.limits, {}, &Limit::seconds).resource;
  }
  return estimate;
}

}  // namespace tpload
