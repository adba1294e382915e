#pragma once

#include <tpload/plan.h>

#include "operations/plan/estimate.h"

namespace tpload {

/// What `tpload plan --json` prints. docs/planning.md and docs/estimates.md give the keys.
std::string plan_json(const LoadPlan& plan, const std::optional<Estimate>& estimate);

}  // namespace tpload
