#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "core/pending.h"

namespace tpload {

struct Message {
  int peer = 0;  ///< Never this rank.
  std::byte* data = nullptr;
  int64_t bytes = 0;  ///< Above 0, and below 1 GiB.
};

/// Moves weights between ranks. One thread drives it, and no call blocks without a deadline.
class Transport {
 public:
  virtual ~Transport() = default;

  /// "mpi" or "nccl".
  virtual std::string name() const = 0;

  /// What this rank is still setting up, for the message of a timeout; empty once it can exchange.
  virtual std::string_view own_work() const { return {}; }

  /// How often an exchange that is under way should be polled.
  virtual double poll_seconds() const { return 100e-6; }

  /// Starts messages that must make progress together. Between two ranks, the n-th send meets the
  /// n-th receive, which has the same size. Several exchanges may be under way; polling any of them
  /// drives them all.
  virtual PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) = 0;

  /// Collective, once every rank's exchanges are done: releases the connections.
  virtual void finish() = 0;

  /// Collective, in place of `finish` after a failure: gives up what is under way, within about two
  /// seconds even if a peer is gone. False if a buffer may still be touched, and must never be
  /// freed.
  virtual bool abandon() noexcept = 0;
};

}  // namespace tpload
