#include "job/watch.h"

#include "core/lists.h"
#include "core/text.h"

namespace tpload {

Watch::Watch(int ranks, double timeout_seconds)
    : timeout_(timeout_seconds), beats_(ranks), clock_(timeout_seconds), last_heard_(ranks) {}

void Watch::hear(int rank, const Beat& beat) {
  last_heard_[rank] = clock_.look();
  if (beat.steps != beats_[rank].steps) last_progress_ = last_heard_[rank];
  bytes_by_phase_[beats_[rank].phase] -= beats_[rank].bytes_done;
  bytes_by_phase_[beat.phase] += beat.bytes_done;
  beats_[rank] = beat;
}

void Watch::hear_arrival(int rank) {
  last_progress_ = last_heard_[rank] = clock_.look();
  beats_[rank].own_work.clear();
}

int64_t Watch::bytes_done(const std::string& phase) const {
  const auto found = bytes_by_phase_.find(phase);
  return found == bytes_by_phase_.end() ? 0 : found->second;
}

std::optional<std::string> Watch::find_stall(const std::vector<std::string>& hosts,
                                             const std::function<bool(int rank)>& has_arrived) {
  const double time = clock_.look();
  if (time < next_check_) return std::nullopt;
  next_check_ = time + 0.05;
  bool stalled = time - last_progress_ > timeout_;
  for (const double heard_at : last_heard_) stalled |= time - heard_at > timeout_;
  if (!stalled) return std::nullopt;

  std::vector<int> silent;
  std::vector<std::string> busy;
  std::vector<std::string> awaited;
  for (int rank = 0; rank < std::ssize(beats_); ++rank) {
    const std::string& work = beats_[rank].own_work;
    if (time - last_heard_[rank] > timeout_ / 2) silent.push_back(rank);
    if (!work.empty()) busy.push_back(cat(describe_rank(rank, hosts), " is still ", work));
    if (!has_arrived(rank)) awaited.push_back(describe_rank(rank, hosts));
  }
  const std::string opening = no_progress_text(timeout_, beats_.front().phase);
  if (!silent.empty()) return opening + silent_ranks_text(silent, hosts);
  if (!busy.empty())
    return cat(opening, join(busy, ", ", 4), "; check its storage and device, or raise --timeout");
  return cat(opening, "awaiting ", join(awaited, ", ", 4),
             "; check the network between them, or raise --timeout");
}

std::string describe_rank(int rank, const std::vector<std::string>& hosts) {
  return cat("rank ", rank, hosts[rank].empty() ? "" : " on " + printable(hosts[rank]));
}

std::string no_progress_text(double timeout, const std::string& phase) {
  return cat("no progress for ", timeout, " s in phase '", phase, "': ");
}

std::string silent_ranks_text(const std::vector<int>& ranks,
                              const std::vector<std::string>& hosts) {
  const auto names = transformed(ranks, [&](int rank) { return describe_rank(rank, hosts); });
  return cat("no answer from ", join(names, ", ", 4),
             "; check for a stopped process, a hung mount or a cut link, or raise --timeout");
}

}  // namespace tpload
