#include "backends/mpi/turn.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

struct TurnList {
  std::mutex mutex;  ///< Also guards the turns' own members.
  std::vector<Turn*> oldest_first;
};

TurnList& turn_list() {
  static TurnList list;
  return list;
}

Error overlap_error() {
  return refusal("two calls overlap on the same ranks, which could mix them up; make one after ",
                 "the other, or give each thread a communicator of its own");
}

}  // namespace

Turn::Turn(MPI_Comm comm, double timeout_seconds) : comm_(comm) {
  TurnList& list = turn_list();
  std::unique_lock lock(list.mutex);
  for (Turn* other : list.oldest_first) {
    if (other->comm_ == comm) overlaps_ = other->overlaps_ = true;
  }
  list.oldest_first.push_back(this);
  lock.unlock();
  const auto has_come = [&] {
    const std::lock_guard looking(list.mutex);
    return *std::ranges::find(list.oldest_first, comm, &Turn::comm_) == this;
  };
  if (poll_until(timeout_seconds, has_come)) return;
  lock.lock();
  std::erase(list.oldest_first, this);
  throw overlap_error();
}

Turn::~Turn() {
  const std::lock_guard lock(turn_list().mutex);
  std::erase(turn_list().oldest_first, this);
}

void Turn::require_no_overlap() const {
  const std::lock_guard lock(turn_list().mutex);
  if (overlaps_) throw overlap_error();
}

}  // namespace tpload
