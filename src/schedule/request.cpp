#include "schedule/request.h"

namespace tpload {

bool FileTraits::is_worth_reading_alone(const View& part) const {
  // From this length on, a system call for each run costs less than the copies of an exchange.
  constexpr int64_t kShortestCachedRun = 8 * kKiB;
  const int64_t run = part.run();
  if (!cached) return run >= shortest_run;
  // Reading through an equal gap costs less than those copies too.
  return run >= kShortestCachedRun || part.span() <= 2 * part.bytes();
}

StagingBudget StagingBudget::divide(int64_t staging, int replicas, bool on_host,
                                    std::span<const FileTraits> files) {
  // A server takes long to answer, and so does a whole exchange with a transfer's other side.
  const bool wants_long_steps = std::ranges::any_of(
      files, [](const FileTraits& file) { return file.remote || file.in_memory; });
  StagingBudget budget;
  budget.bounce = staging / 4;
  const auto box_within = [](int64_t room) {
    return round_down(std::min(room / kLanes / 2, 256 * kMiB), 4 * kKiB);
  };
  // A GPU's boxes leave room for NCCL's buffers. The host has the same chunks, so that a plan's
  // traffic holds for both.
  budget.box = box_within(staging / 8 * 5);
  // With smaller chunks, more replicas have something to read in each round.
  const int64_t longest =
      wants_long_steps ? std::clamp(budget.bounce / kMostRequests, 4 * kMiB, 16 * kMiB) : 4 * kMiB;
  budget.chunk = std::min({longest, budget.box / 3, std::max(budget.box / replicas, 512 * kKiB)});
  // On the host, a larger box would only mean more fresh pages to clear.
  if (on_host && !wants_long_steps) {
    budget.box =
        std::min(box_within(staging - budget.bounce), std::max(8 * kMiB, budget.chunk * replicas));
  }
  // A GPU's copies cost next to nothing.
  if (!on_host) budget.largest_packed = budget.chunk;
  return budget;
}

bool should_relay(const Mesh& mesh, std::span<const FileTraits> files) {
  // An inbox has room for a whole chunk from each of so many, and sending directly saves copies.
  constexpr int kMostReplicasInTeam = 4;
  return mesh.dp > kMostReplicasInTeam && std::ranges::all_of(files, [](const FileTraits& file) {
           return file.readers.empty() && !file.in_memory;
         });
}

}  // namespace tpload
