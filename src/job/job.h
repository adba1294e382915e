#pragma once

#include <tpload/error.h>
#include <tpload/options.h>

#include <functional>
#include <memory>

#include "core/timeline.h"
#include "job/watch.h"
#include "transport/peers.h"

namespace tpload {

/// A bad timeout is refused like any bad option, and the job needs a good one to get that far.
inline double usable_timeout(double seconds) { return seconds > 0 ? seconds : Options().timeout; }

/// The ranks of one load, which succeed or fail together. Rank 0 coordinates: the others tell it
/// that they are alive, have arrived at a collective, or have failed, and it answers. So a failure
/// reaches every rank with one message, and a timeout can say who is missing. If rank 0 itself is
/// silent, another rank takes over to end the job.
///
/// A lone process is a job of one. One thread drives it.
class Job {
 public:
  struct Hooks {
    std::function<void(const Progress&)> on_progress;

    /// Called once, before any clean-up that might block. `reporter` is true on one rank. It is for
    /// a program that then ends, so with it a failed rank does not wait for rank 0 to join.
    std::function<void(const Error&, bool reporter)> on_failure;

    /// Called very often, for as long as the driving thread is not stuck. It must not throw.
    std::function<void(const std::string& phase)> on_step;

    /// A line that `run` adds to any error, about what the failure leaves behind.
    std::string aftermath;
  };

  using Combine = std::function<std::string(std::vector<std::string> by_rank)>;

  /// `peers` is null for a lone process.
  Job(std::unique_ptr<Peers> peers, double timeout_seconds, Hooks hooks);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::string& host(int rank) const { return hosts_[rank]; }
  std::string describe(int rank) const { return describe_rank(rank, hosts_); }

  /// "rank 2 on node7", for the lowest, and "and 3 more" after it if there are several.
  std::string describe(const std::vector<int>& ranks) const;

  Transport& host_transport() { return peers_->transport(); }

  /// Runs this rank's part. Whatever any rank throws is thrown here on all, as one Error.
  void run(const std::function<void()>& work);

  // The rest is for `work` to call.

  void enter(std::string phase, int64_t bytes_total = 0);
  void set_aftermath(std::string line) { hooks_.aftermath = std::move(line); }

  /// Collective: rank 0 combines every rank's bytes, and all get the result.
  std::string reduce(std::string mine, const Combine& combine);
  std::vector<std::string> all_gather(std::string mine);
  std::string broadcast(std::string from_rank_zero);
  void barrier() { broadcast(""); }

  /// Long local work calls this often. It throws once the job has failed or timed out.
  /// `bytes_done` counts from the start of the phase.
  void poll(int64_t bytes_done, bool advanced, std::string_view own_work);

  /// For a few steps that must not stop halfway: the progress hook, which may throw, is put off,
  /// and so briefly is the command's end on a signal. Failures and timeouts still throw.
  void uninterrupted(const std::function<void()>& work);

  /// Tells all ranks, and returns the error that they agree on. Code that must clean up together
  /// with the other ranks calls it first.
  Error fail(const Error& error);

  /// Runs `undo` if the job fails, once this rank's failure has been told. A destructor would act
  /// sooner, and another rank might then fail of that, and be blamed. It must not throw.
  void undo_on_failure(std::function<void()> undo) { undos_.push_back(std::move(undo)); }

  /// Collective: the seconds to add to this rank's `now()` to get rank 0's.
  double clock_offset();

  /// The phases so far, the present one included.
  Timeline phases() const;

  /// When this rank waited for others in a collective.
  const Timeline& waits() const { return waits_; }

 private:
  enum class Kind : char { beat, answer, arrive, result, failed, verdict, takeover };

  /// Of the ranks that offer to speak in place of rank 0, the lowest does.
  struct Takeover {
    int rank = 0;
    Error verdict;
    Deadline due;
  };

  /// A beat that rank 0 has yet to answer.
  struct Unanswered {
    double sent_at = 0;
    Deadline due;
  };

  void post(int peer, Kind kind, std::string bytes);
  void read_letters();
  void handle(int from, Kind kind, std::string bytes);
  void pass_on_result(const std::string& result);
  void hear_arrival(int from, std::string bytes);
  void hear_answer(std::string_view bytes);
  void keep_in_touch();
  void step();
  void wait_until(const std::function<bool()>& done, void (Job::*each_time)());
  void settle_failures();
  void take_over(const Error& verdict);
  void hear_takeover(int from, const Error& verdict);
  void conclude(const Error& verdict, bool reporter);
  Error agreed_failure() const;
  Error own_failure(const Error& error) const;

  std::unique_ptr<Peers> peers_;
  int rank_;
  int size_;
  double timeout_;
  double beat_seconds_;
  Hooks hooks_;
  std::vector<std::string> hosts_;

  Beat own_;
  Progress progress_;
  double next_beat_ = 0;
  double next_progress_ = 0;
  std::optional<Takeover> takeover_;
  std::optional<Error> verdict_;
  Timeline phases_;
  double phase_began_ = 0;
  Timeline waits_;
  std::vector<std::function<void()>> undos_;

  // On rank 0.
  Watch watch_;
  std::vector<std::optional<std::string>> arrivals_;  ///< By rank, at the present collective.
  int arrived_ = 0;
  std::vector<std::pair<int, Error>> failures_;  ///< In the order in which they were heard of.

  // On the others.
  std::optional<Unanswered> unanswered_;
  std::optional<std::string> result_;
  double round_trip_ = 0;    ///< Of the last beat.
  double clock_offset_ = 0;  ///< As the last beat found it.
};

}  // namespace tpload
