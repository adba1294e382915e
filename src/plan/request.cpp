#include "plan/request.h"

namespace tpload {

StagingBudget StagingBudget::divide(int64_t staging, int replicas, bool on_host) {
  StagingBudget budget;
  budget.bounce = staging / 4;
  budget.box = round_down(std::min((staging - budget.bounce) / kLanes / 2, 256 * kMiB), 4 * kKiB);
  // With smaller chunks, more replicas have something to read in each round.
  budget.chunk = std::min({4 * kMiB, budget.box / 3, std::max(budget.box / replicas, 512 * kKiB)});
  // On the host, a larger box would only mean more fresh pages to clear.
  if (on_host) budget.box = std::min(budget.box, std::max(8 * kMiB, budget.chunk * replicas));
  return budget;
}

}  // namespace tpload
