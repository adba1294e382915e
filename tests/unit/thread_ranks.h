#pragma once

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "core/errors.h"
#include "job/job.h"

// Threads as the ranks of a job, so that tests need no MPI.

namespace tpload {

struct PostOffice {
  /// A message whose other end has not been started.
  struct Half {
    Message message;
    bool sends = false;
    std::shared_ptr<int> unfinished;  ///< Counts the messages of its exchange.
  };

  std::mutex mutex;
  std::vector<std::deque<Letter>> boxes;
  std::map<std::pair<int, int>, std::deque<Half>> routes;  ///< By sender and receiver.
};

/// Whichever end comes second copies the bytes, so a buffer is in use until its exchange is done.
class ThreadTransport final : public Transport {
 public:
  ThreadTransport(PostOffice& office, int rank) : office_(office), rank_(rank) {}

  std::string name() const override { return "threads"; }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    const auto unfinished = std::make_shared<int>(sends.size() + receives.size());
    const std::lock_guard lock(office_.mutex);
    for (const Message& send : sends) meet({rank_, send.peer}, {send, true, unfinished});
    for (const Message& wish : receives) meet({wish.peer, rank_}, {wish, false, unfinished});
    return std::make_unique<Exchange>(office_.mutex, unfinished);
  }

  void finish() override {}

  bool abandon() noexcept override {
    const std::lock_guard lock(office_.mutex);
    for (auto& entry : office_.routes) {
      if (entry.first.first == rank_ || entry.first.second == rank_) entry.second.clear();
    }
    return true;
  }

 private:
  class Exchange final : public Pending {
   public:
    Exchange(std::mutex& mutex, std::shared_ptr<int> unfinished)
        : mutex_(mutex), unfinished_(std::move(unfinished)) {}

    bool done() override {
      const std::lock_guard lock(mutex_);
      return *unfinished_ == 0;
    }

   private:
    std::mutex& mutex_;
    std::shared_ptr<int> unfinished_;
  };

  void meet(std::pair<int, int> route, const PostOffice::Half& mine) {
    std::deque<PostOffice::Half>& waiting = office_.routes[route];
    if (waiting.empty() || waiting.front().sends == mine.sends) return waiting.push_back(mine);
    const PostOffice::Half other = waiting.front();
    waiting.pop_front();
    const Message& from = mine.sends ? mine.message : other.message;
    const Message& to = mine.sends ? other.message : mine.message;
    if (from.bytes != to.bytes) throw failure("a send meets a receive of another size");
    std::memcpy(to.data, from.data, from.bytes);
    --*mine.unfinished;
    --*other.unfinished;
  }

  PostOffice& office_;
  int rank_;
};

class ThreadPeers final : public Peers {
 public:
  ThreadPeers(PostOffice& office, int rank)
      : office_(office), rank_(rank), transport_(office, rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(office_.boxes.size()); }

  void post(int peer, std::string bytes) override {
    const std::lock_guard lock(office_.mutex);
    office_.boxes[peer].push_back({rank_, std::move(bytes)});
  }

  std::optional<Letter> poll() override {
    const std::lock_guard lock(office_.mutex);
    std::deque<Letter>& box = office_.boxes[rank_];
    if (box.empty()) return std::nullopt;
    Letter letter = std::move(box.front());
    box.pop_front();
    return letter;
  }

  Transport& transport() override { return transport_; }
  bool close() noexcept override { return true; }

 private:
  PostOffice& office_;
  int rank_;
  ThreadTransport transport_;
};

/// Each rank's error message; empty where it succeeded.
inline std::vector<std::string> run_thread_ranks(int ranks, double timeout,
                                                 const std::function<void(Job&)>& work,
                                                 const Job::Hooks& hooks = {}) {
  PostOffice office{.boxes = std::vector<std::deque<Letter>>(ranks)};
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Job job(std::make_unique<ThreadPeers>(office, rank), timeout, hooks);
      try {
        job.run([&] { work(job); });
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

}  // namespace tpload
