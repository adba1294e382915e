#include "core/worker_pool.h"

#include <sched.h>

#include <atomic>
#include <chrono>
#include <system_error>

#include "core/errors.h"

namespace tpload {
namespace {

thread_local const WorkerPool* own_pool = nullptr;

}  // namespace

struct WorkerPool::Batch {
  Task task;
  std::size_t count = 0;
  std::size_t started = 0;
  std::size_t ended = 0;
  std::exception_ptr error;
  std::atomic<bool> failed = false;  ///< Set after `error`, which then never changes.
  std::atomic<bool> done = false;
};

WorkerPool::WorkerPool(int threads, const std::vector<int>& cpus) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const int cpu : cpus) CPU_SET(cpu, &allowed);
  try {
    for (int worker = 0; worker < threads; ++worker) {
      threads_.emplace_back([this, worker, allowed] {
        // A refusal only costs speed.
        if (CPU_COUNT(&allowed) > 0) sched_setaffinity(0, sizeof allowed, &allowed);
        work(worker);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw failure("cannot start a thread: ", error.code().message(),
                  "; lower --threads, or raise the job's limits on memory and processes");
  } catch (...) {
    stop();
    throw;
  }
}

WorkerPool::~WorkerPool() { stop(); }

void WorkerPool::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  task_queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

PendingPtr WorkerPool::run(std::size_t count, Task task, Priority priority) {
  if (count == 0) return nullptr;
  auto batch = std::make_shared<Batch>();
  batch->task = std::move(task);
  batch->count = count;
  {
    const std::lock_guard lock(mutex_);
    queues_[static_cast<std::size_t>(priority)].push_back(batch);
  }
  task_queued_.notify_all();
  return pending_until([batch] {
    const bool done = batch->done;
    if (batch->failed) std::rethrow_exception(batch->error);
    return done;
  });
}

void WorkerPool::work(int worker) {
  own_pool = this;
  std::unique_lock lock(mutex_);
  for (;;) {
    task_queued_.wait(lock,
                      [&] { return stopping_ || !queues_[0].empty() || !queues_[1].empty(); });
    if (stopping_) return;
    auto& queue = queues_[queues_[0].empty() ? 1 : 0];
    const std::shared_ptr<Batch> batch = queue.front();
    const std::size_t index = batch->started++;
    if (batch->started == batch->count) queue.pop_front();
    ++running_;
    lock.unlock();
    std::exception_ptr error;
    try {
      if (!batch->failed) batch->task(index, worker);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    --running_;
    if (error && !batch->failed) {
      batch->error = error;
      batch->failed = true;
    }
    batch->done = ++batch->ended == batch->count;
    news_ |= batch->done || batch->failed;
    if (batch->done || batch->failed || cancelling_) batch_ended_.notify_one();
  }
}

void WorkerPool::wait(double seconds) {
  std::unique_lock lock(mutex_);
  batch_ended_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return news_; });
  news_ = false;
}

void WorkerPool::cancel() noexcept {
  std::unique_lock lock(mutex_);
  for (auto& queue : queues_) queue.clear();
  cancelling_ = true;
  batch_ended_.wait(lock, [&] { return running_ == 0; });
  cancelling_ = false;
}

bool WorkerPool::is_in_task() { return own_pool != nullptr; }

bool WorkerPool::is_task_cancelled() {
  return is_in_task() && (own_pool->cancelling_ || own_pool->stopping_);
}

void run_on_threads(std::size_t count, int most_threads,
                    const std::function<void(std::size_t)>& task,
                    const std::function<void()>& watch) {
  WorkerPool pool(static_cast<int>(std::min<std::size_t>(count, most_threads)));
  const PendingPtr tasks = pool.run(count, [&](std::size_t index, int) { task(index); });
  while (!is_done(tasks)) {
    if (WorkerPool::is_task_cancelled()) throw failure("was cancelled");
    if (watch) watch();
    pool.wait(0.02);
  }
}

}  // namespace tpload
