#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>

#include "backends/cuda/nccl/communicator.h"

namespace tpload {

/// The work of the one thread that is ever inside a communicator. NCCL can block without end while
/// it connects a borrowed communicator, and in destroying or aborting any; this thread can then be
/// left behind.
class NcclThread {
 public:
  struct Group {
    MessageGroup messages;
    std::atomic<bool> done = false;
  };

  enum class Order : std::uint8_t { exchange, finish, abandon };

  NcclThread(int device, ncclComm_t borrowed) : device_(device), communicator_(device, borrowed) {}

  /// The thread itself, from `start` until it has carried out an order to finish or abandon.
  void run(const std::function<void(Communicator&)>& start) noexcept;

  // Other threads call the rest, and none of it blocks.

  void submit(std::shared_ptr<Group> group);
  void give(Order order);
  void throw_if_failed();
  bool has_started() const { return has_started_; }
  bool has_ended() const { return has_ended_; }

  /// Whether it has ended, and no kernel of NCCL's will touch a buffer again.
  bool has_released_buffers() const { return has_ended_ && is_quiet_; }

 private:
  struct Launched {
    std::shared_ptr<Group> group;
    PendingPtr ended;
  };

  bool await_work();
  void pump();
  std::shared_ptr<Group> take_waiting();
  void fail(std::exception_ptr error);

  int device_;
  Communicator communicator_;
  std::shared_ptr<Group> launching_;
  std::deque<Launched> launched_;

  std::mutex mutex_;
  std::condition_variable news_;
  std::deque<std::shared_ptr<Group>> waiting_;
  std::exception_ptr error_;
  std::atomic<Order> order_ = Order::exchange;
  std::atomic<bool> has_started_ = false;
  std::atomic<bool> is_quiet_ = false;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace tpload
