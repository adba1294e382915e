#pragma once

#include <optional>
#include <string>

#include "transport/transport.h"

namespace tpload {

struct Letter {
  int from = 0;
  std::string bytes;
};

/// The ranks of one load, as a launcher or the caller connected them. Letters carry everything but
/// weights. One thread drives it, and no call blocks without a deadline.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Letters to one rank arrive in order. They may be of any size, and never go to this rank.
  virtual void post(int peer, std::string bytes) = 0;

  /// The next letter, if one has come. It also drives those that were posted.
  virtual std::optional<Letter> poll() = 0;

  /// For weights in host memory.
  virtual Transport& transport() = 0;

  /// Throws if this process has begun another call on the same ranks, at any time during this one.
  virtual void require_no_overlap() const {}

  /// Collective, and the last call: delivers or drops the letters still under way, within about two
  /// seconds even if a peer is gone. False if one did not answer.
  virtual bool close() noexcept = 0;
};

}  // namespace tpload
