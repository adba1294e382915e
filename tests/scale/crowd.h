#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "core/errors.h"
#include "meter.h"
#include "transport/peers.h"

namespace tpload {

struct Mailbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Letter> letters;
};

/// For thousands of threads as ranks. A rank that keeps finding no letter sleeps until one comes,
/// so that waiting for the others costs it next to nothing.
class CrowdPeers final : public Peers {
 public:
  CrowdPeers(std::vector<Mailbox>& boxes, int rank) : boxes_(boxes), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(boxes_.size()); }

  void post(int peer, std::string bytes) override {
    vain_polls_ = 0;
    count_memory(-heap_bytes(bytes));
    const Unmetered in_the_mail;
    const std::lock_guard lock(boxes_[peer].mutex);
    boxes_[peer].letters.push_back({rank_, std::move(bytes)});
    boxes_[peer].filled.notify_one();
  }

  std::optional<Letter> poll() override {
    constexpr int kPollsOfABusyRank = 4;
    Mailbox& box = boxes_[rank_];
    std::unique_lock lock(box.mutex);
    if (++vain_polls_ > kPollsOfABusyRank) {
      vain_polls_ = 0;
      box.filled.wait_for(lock, std::chrono::milliseconds(size()),
                          [&] { return !box.letters.empty(); });
    }
    if (box.letters.empty()) return std::nullopt;
    vain_polls_ = 0;
    Letter letter = std::move(box.letters.front());
    count_memory(heap_bytes(letter.bytes));
    const Unmetered in_the_mail;
    box.letters.pop_front();
    return letter;
  }

  Transport& transport() override { throw failure("these ranks move no weights"); }
  bool close() noexcept override { return true; }

 private:
  static std::int64_t heap_bytes(const std::string& text) {
    const bool is_inline = text.capacity() == std::string().capacity();
    return is_inline ? 0 : static_cast<std::int64_t>(text.capacity());
  }

  std::vector<Mailbox>& boxes_;
  int rank_;
  int vain_polls_ = 0;
};

}  // namespace tpload
