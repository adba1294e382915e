#pragma once

#include <tpload/plan.h>

#include "placement/placement.h"

namespace tpload {

/// A plan, with what it was made from.
struct Forecast {
  Checkpoint checkpoint;
  Placement placement;
  LoadPlan plan;
};

/// Takes the steps of a load up to its first read, for all ranks at once.
Forecast make_forecast(const std::string& path, const Options& options);

}  // namespace tpload
