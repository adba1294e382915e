#include <tpload/plan.h>

#include "core/errors.h"
#include "core/json.h"
#include "planning/forecast.h"

namespace tpload {
namespace {

Json device_json(const MapDevice& device) {
  return std::visit([](const auto& value) { return Json(value); }, device);
}

}  // namespace

LoadPlan plan(const std::filesystem::path& checkpoint, const Options& options) {
  try {
    return make_forecast(checkpoint, options).plan;
  } catch (...) {
    throw current_error();
  }
}

std::string to_json(const LoadPlan& plan) {
  Json map = Json::object();
  for (const auto& [module, device] : plan.device_map) {
    append_member(map, module, device_json(device));
  }
  Json devices = Json::array();
  for (const auto& [device, bytes, budget] : plan.devices) {
    devices.push_back({{"device", device_json(device)},
                       {"bytes", bytes},
                       {"budget", budget ? Json(*budget) : Json()}});
  }
  Json ranks = Json::array();
  for (const auto& [rank, bytes_read, bytes_placed] : plan.ranks) {
    ranks.push_back({{"rank", rank}, {"bytes_read", bytes_read}, {"bytes_placed", bytes_placed}});
  }
  return dump_json({{"device_map", std::move(map)},
                    {"devices", std::move(devices)},
                    {"ranks", std::move(ranks)},
                    {"warnings", plan.warnings}}) +
         '\n';
}

}  // namespace tpload
