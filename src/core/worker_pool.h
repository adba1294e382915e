#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/pending.h"

namespace tpload {

/// Threads for reads and host copies. One thread submits work and polls it.
class WorkerPool {
 public:
  /// Urgent tasks hold staging, or keep another rank waiting; the others fill the gaps.
  enum class Priority { urgent, background };

  /// Gets its number in the batch, and that of the thread.
  using Task = std::function<void(std::size_t index, int worker)>;

  /// The threads run on `cpus`, or wherever the caller may if that is empty.
  explicit WorkerPool(int threads, const std::vector<int>& cpus = {});
  ~WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  int size() const { return static_cast<int>(threads_.size()); }

  /// Runs `count` tasks, starting them in order. After one throws, the rest are dropped.
  PendingPtr run(std::size_t count, Task task, Priority priority = Priority::urgent);

  /// Sleeps until a batch has ended since the last call, or for this long.
  void wait(double seconds);

  /// Drops the queued tasks, and waits for the running ones: none may outlive its buffers.
  void cancel() noexcept;

  /// For a task that may wait long: whether its pool is waiting for it to give up.
  static bool is_task_cancelled();
  static bool is_in_task();

 private:
  struct Batch;

  void work(int worker);
  void stop() noexcept;

  std::mutex mutex_;
  std::condition_variable task_queued_;
  std::condition_variable batch_ended_;
  std::array<std::deque<std::shared_ptr<Batch>>, 2> queues_;  ///< By Priority.
  int running_ = 0;
  bool news_ = false;
  std::atomic<bool> cancelling_ = false;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

/// For tasks that wait on a network: runs them on threads of their own, and returns once all have
/// ended. Meanwhile the caller runs `watch`, which may throw to cancel them.
void run_on_threads(std::size_t count, int most_threads,
                    const std::function<void(std::size_t index)>& task,
                    const std::function<void()>& watch = nullptr);

}  // namespace tpload
