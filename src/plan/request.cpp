#include "plan/request.h"

namespace tpload {

bool FileTraits::is_worth_reading_alone(const View& part) const {
  constexpr int64_t kShortestCachedRun = 64 * kKiB;
  constexpr int64_t kNarrowRun = kKiB;
  const int64_t run = part.run();
  if (!cached) return run >= shortest_run;
  // Narrow columns are copied four times on their way to another rank. Reading through an equal
  // gap costs less.
  return run >= kShortestCachedRun || run == part.bytes() ||
         (run < kNarrowRun && part.span() <= 2 * part.bytes());
}

StagingBudget StagingBudget::divide(int64_t staging, int replicas, bool on_host) {
  StagingBudget budget;
  budget.bounce = staging / 4;
  // A GPU's boxes leave room for NCCL's buffers.
  const int64_t boxes = on_host ? staging - budget.bounce : staging / 8 * 5;
  budget.box = round_down(std::min(boxes / kLanes / 2, 256 * kMiB), 4 * kKiB);
  // With smaller chunks, more replicas have something to read in each round.
  budget.chunk = std::min({4 * kMiB, budget.box / 3, std::max(budget.box / replicas, 512 * kKiB)});
  // On the host, a larger box would only mean more fresh pages to clear.
  if (on_host) budget.box = std::min(budget.box, std::max(8 * kMiB, budget.chunk * replicas));
  // A GPU's copies cost next to nothing.
  if (!on_host) budget.largest_packed = budget.chunk;
  return budget;
}

}  // namespace tpload
