#pragma once

#include <tpload/error.h>
#include <tpload/options.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace tpload {

/// A stage's number, "cpu" or "disk".
using MapDevice = std::variant<int, std::string>;

/// Module names and their devices, in the model's order. A tensor goes where its longest dotted
/// prefix does; "" is the whole model.
using DeviceMap = std::vector<std::pair<std::string, MapDevice>>;

struct DevicePlan {
  MapDevice device;
  std::int64_t bytes = 0;              ///< On its fullest rank, with the buffers the model makes.
  std::optional<std::int64_t> budget;  ///< Without the reserve; empty if none was given.
};

struct RankPlan {
  int rank = 0;
  std::int64_t bytes_read = 0;
  std::int64_t bytes_placed = 0;  ///< In memory and in the offload folder.
};

/// What a load with the same options will do.
struct LoadPlan {
  DeviceMap device_map;
  std::vector<DevicePlan> devices;
  std::vector<RankPlan> ranks;
  std::vector<std::string> warnings;
};

/// Plans from a checkpoint's headers, or from a config.json alone, with no MPI and no GPU. The mesh
/// describes the job to come, and tp defaults to 1. Throws an Error if the model does not fit.
LoadPlan plan(const std::filesystem::path& checkpoint, const Options& options = {});

/// What `tpload plan --json` prints.
std::string to_json(const LoadPlan& plan);

}  // namespace tpload
