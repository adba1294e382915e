#include "operations/plan/plan_json.h"

#include "core/json.h"

namespace tpload {
namespace {

Json device_json(const MapDevice& device) {
  return std::visit([](const auto& value) { return Json(value); }, device);
}

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json estimate_json(const Estimate& estimate) {
  Json limits = Json::object();
  for (const Limit& limit : estimate.limits) {
    limits[resource_name(limit.resource)] = {{"bytes", limit.bytes},
                                             {"bytes_per_second", or_null(limit.rate)},
                                             {"seconds", or_null(limit.seconds())}};
  }
  Json nodes = Json::array();
  for (const auto& [read, sent, received] : estimate.nodes) {
    nodes.push_back({{"node", nodes.size()},
                     {"bytes_read", read},
                     {"bytes_sent", sent},
                     {"bytes_received", received}});
  }
  return {{"seconds", or_null(estimate.seconds)},
          {"bottleneck", estimate.bottleneck ? Json(resource_name(*estimate.bottleneck)) : Json()},
          {"exchange_seconds", or_null(estimate.exchange_seconds)},
          {"relay_seconds", or_null(estimate.relay_seconds)},
          {"limits", std::move(limits)},
          {"nodes", std::move(nodes)}};
}

}  // namespace

std::string plan_json(const LoadPlan& plan, const std::optional<Estimate>& estimate) {
  Json map = Json::object();
  for (const auto& [module, device] : plan.device_map) {
    append_member(map, module, device_json(device));
  }
  Json devices = Json::array();
  for (const auto& [device, bytes, budget] : plan.devices) {
    devices.push_back(
        {{"device", device_json(device)}, {"bytes", bytes}, {"budget", or_null(budget)}});
  }
  Json ranks = Json::array();
  for (const auto& [rank, bytes_read, bytes_placed] : plan.ranks) {
    ranks.push_back({{"rank", rank}, {"bytes_read", bytes_read}, {"bytes_placed", bytes_placed}});
  }
  Json json{{"device_map", std::move(map)},
            {"devices", std::move(devices)},
            {"ranks", std::move(ranks)},
            {"warnings", plan.warnings}};
  if (estimate) json["estimate"] = estimate_json(*estimate);
  return dump_json(json) + '\n';
}

std::string to_json(const LoadPlan& plan) { return plan_json(plan, std::nullopt); }

}  // namespace tpload
