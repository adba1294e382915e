#pragma once

#include <tpload/options.h>

#include "pipeline/hardware/hardware.h"
#include "pipeline/move/passes.h"

// The few of the options that each step takes.

namespace tpload {

inline bool asks_for_map(const Options& options) {
  return !options.device_map.empty() || !options.max_memory.empty();
}

OpenSettings open_settings(const Options& options);
DeviceSettings device_settings(const Options& options);
MoveSettings move_settings(const Options& options);

/// Reads the device map's file, if there is one. In a job, that is collective.
PlaceRequest place_request(Storage& storage, const Options& options);

/// For work that only streams the weights. It still refuses `--device cuda` without a GPU.
Options host_only(Options options);

}  // namespace tpload
