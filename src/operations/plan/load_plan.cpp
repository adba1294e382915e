#include <tpload/plan.h>

#include "core/errors.h"
#include "operations/plan/forecast.h"
#include "operations/plan/plan_json.h"

namespace tpload {

LoadPlan plan(const std::filesystem::path& checkpoint, const Options& options) {
  try {
    return make_forecast(checkpoint, options).plan;
  } catch (...) {
    throw current_error();
  }
}

std::string to_json(const LoadPlan& plan) { return plan_json(plan, std::nullopt); }

}  // namespace tpload
