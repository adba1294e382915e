#include "backends/cuda/nccl/nccl_thread.h"

#include "core/poll_until.h"

namespace tpload {

void NcclThread::run(const std::function<void(Communicator&)>& start) noexcept {
  try {
    check_cuda(cudaSetDevice(device_), "cudaSetDevice");
    start(communicator_);
    while (await_work()) pump();
    if (order_ == Order::finish) communicator_.close([&] { return order_ == Order::abandon; });
  } catch (...) {
    fail(std::current_exception());
  }
  is_quiet_ = communicator_.abort() &&
              poll_until(kGiveUpSeconds, [&] { return communicator_.stream().is_idle(); });
  has_ended_ = true;
}

void NcclThread::submit(std::shared_ptr<Group> group) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(group));
  news_.notify_one();
}

void NcclThread::give(Order order) {
  const std::lock_guard lock(mutex_);
  order_ = order;
  news_.notify_one();
}

void NcclThread::throw_if_failed() {
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
}

/// False once it is told to end.
bool NcclThread::await_work() {
  constexpr std::chrono::microseconds kPollInterval(20);
  const bool may_launch = has_started_ && !launching_;
  const auto has_news = [&] {
    return order_ != Order::exchange || (may_launch && !waiting_.empty());
  };
  std::unique_lock lock(mutex_);
  if (may_launch && launched_.empty()) {
    news_.wait(lock, has_news);
  } else {
    news_.wait_for(lock, kPollInterval, has_news);
  }
  return order_ == Order::exchange;
}

void NcclThread::pump() {
  // NCCL's kernels also end on an error, so its state is read after their events.
  const auto running = std::find_if(launched_.begin(), launched_.end(),
                                    [](const Launched& each) { return !each.ended->done(); });
  if (!communicator_.is_free()) return;
  has_started_ = true;
  std::for_each(launched_.begin(), running, [](const Launched& each) { each.group->done = true; });
  launched_.erase(launched_.begin(), running);

  if (launching_) launched_.push_back({launching_, communicator_.stream().mark()});
  launching_ = take_waiting();
  if (launching_) communicator_.launch(launching_->messages);
}

std::shared_ptr<NcclThread::Group> NcclThread::take_waiting() {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return nullptr;
  std::shared_ptr<Group> group = std::move(waiting_.front());
  waiting_.pop_front();
  return group;
}

/// The abort waits for its order: the errors that it causes on other ranks must not come first.
void NcclThread::fail(std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  news_.wait(lock, [&] { return order_ != Order::exchange; });
}

}  // namespace tpload
