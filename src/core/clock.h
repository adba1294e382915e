#pragma once

#include <algorithm>
#include <chrono>

namespace tpload {

/// Seconds on a clock that never goes back.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Counts the seconds of a wait, for someone who keeps looking. A long gap between two looks means
/// that the waiter was itself stopped or busy, which is no fault of whoever it awaits. So one gap
/// counts for a quarter of the limit at most.
class WaitClock {
 public:
  explicit WaitClock(double limit_seconds) : longest_gap_(limit_seconds / 4) {}

  double look() {
    const double time = now();
    waited_ += std::min(time - looked_at_, longest_gap_);
    looked_at_ = time;
    return waited_;
  }

 private:
  double longest_gap_;
  double looked_at_ = now();
  double waited_ = 0;
};

/// The end of such a wait.
class Deadline {
 public:
  explicit Deadline(double seconds) : seconds_(seconds), clock_(seconds) {}

  bool has_passed() { return clock_.look() >= seconds_; }

 private:
  double seconds_;
  WaitClock clock_;
};

}  // namespace tpload
