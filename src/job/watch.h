#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/arithmetic.h"
#include "core/clock.h"

namespace tpload {

/// What a rank says of itself, a few times a second.
struct Beat {
  std::string phase;
  std::string own_work;  ///< Empty if it only awaits other ranks.
  int64_t bytes_done = 0;
  int64_t steps = 0;  ///< Grows with any progress.

  auto fields() { return std::tie(phase, own_work, bytes_done, steps); }
};

/// Rank 0's picture of the job: who is alive, and whether anything moves.
class Watch {
 public:
  Watch(int ranks, double timeout_seconds);

  void hear(int rank, const Beat& beat);
  void hear_arrival(int rank);

  int64_t bytes_done(const std::string& phase) const;

  /// Once the job, or one rank, has stood still for the timeout: who is awaited, and where.
  std::optional<std::string> find_stall(const std::vector<std::string>& hosts,
                                        const std::function<bool(int rank)>& has_arrived);

 private:
  double timeout_;
  std::vector<Beat> beats_;
  std::map<std::string, int64_t> bytes_by_phase_;  ///< Summed over `beats_`.

  WaitClock clock_;  ///< The times below are its own.
  std::vector<double> last_heard_;
  double last_progress_ = 0;
  double next_check_ = 0;
};

/// "rank 2 on node7".
std::string describe_rank(int rank, const std::vector<std::string>& hosts);

std::string no_progress_text(double timeout, const std::string& phase);
std::string silent_ranks_text(const std::vector<int>& ranks, const std::vector<std::string>& hosts);

}  // namespace tpload
