#pragma once

#include <chrono>
#include <thread>

#include "core/clock.h"

namespace tpload {

/// How long cleaning up after a failure waits for a peer or a device.
inline constexpr double kGiveUpSeconds = 2;

/// Calls `is_ready` until it holds; false if `seconds` pass first. Short waits never sleep, and
/// long ones leave the core to others.
template <class Condition>
bool poll_until(double seconds, const Condition& is_ready) {
  constexpr double kSpinSeconds = 1e-3;
  const double start = now();
  for (Deadline deadline(seconds); !is_ready();) {
    if (deadline.has_passed()) return false;
    if (now() - start < kSpinSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return true;
}

}  // namespace tpload
