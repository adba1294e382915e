#pragma once

#include <atomic>
#include <csignal>
#include <mutex>
#include <optional>
#include <string>

namespace tpload {

/// A thread that ends the process where the main thread cannot: that one may be stuck in a read, in
/// MPI or in cleaning up, or a signal may ask for the end. It removes the drafts of files first.
class Watchdog {
 public:
  /// Cleaning up after a failure may wait on a hung read or a lost peer, but not for longer.
  static constexpr double kCleanUpSeconds = 1;

  /// Call it once, before any other thread exists. The watchdog lasts as long as the process.
  static Watchdog& start(double timeout_seconds);

  /// The main thread is alive, and in this phase. The calls here are that thread's to make.
  void hear(const std::string& phase);

  /// It is about to wait for the other ranks in a call that has no deadline.
  void await_ranks(const std::string& phase, const std::string& call);

  /// It may take as long as it likes, until its next phase.
  void rest() { watching_ = false; }

  /// The job has failed, and has `seconds` from the first such call to clean up. If the process is
  /// already being ended, this never returns, so that no echo of that is reported.
  void end_soon(int exit_status, double seconds);

 private:
  explicit Watchdog(double timeout_seconds);

  [[noreturn]] void watch();
  void judge_standstill(double seconds);
  std::optional<std::string> account_of_standstill(double overdue) const;

  double timeout_;
  sigset_t signals_{};
  std::atomic<bool> watching_ = false;
  std::atomic<bool> heard_ = false;
  std::atomic<int> exit_status_ = 0;
  std::atomic<double> clean_up_seconds_ = 0;

  /// Guards the two below, which only the main thread writes. It is kept while the process ends.
  std::mutex mutex_;
  std::string phase_;
  std::string awaited_in_;
};

}  // namespace tpload
