#pragma once

#include <memory>
#include <vector>

#include "core/errors.h"
#include "meter.h"
#include "transport/peers.h"

// Thousands of ranks take turns on a few cores here, so rank 0 waits far longer than in a cluster.
// Its own work is measured in a replay of the letters that it got, which come as soon as they can.

namespace tpload {

struct RecordedLetter {
  Letter letter;
  int posts_before = 0;
};

using Recording = std::vector<RecordedLetter>;

/// Counts what rank 0 posts, other than its answers. It answers only heartbeats, and at once.
class PostCounter {
 public:
  void note_poll(const std::optional<Letter>& letter) { sender_ = letter ? letter->from : -1; }

  /// True for an answer.
  bool note_post(int peer) {
    posts_ += peer == sender_ ? 0 : 1;
    return peer == sender_;
  }

  int posts() const { return posts_; }

 private:
  int sender_ = -1;
  int posts_ = 0;
};

/// It drops the answers, so each rank sends one heartbeat, as in a set-up of under half a second.
class RecordingPeers final : public Peers {
 public:
  RecordingPeers(std::unique_ptr<Peers> real, Recording& recording)
      : real_(std::move(real)), recording_(recording) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }

  void post(int peer, std::string bytes) override {
    if (!counter_.note_post(peer)) real_->post(peer, std::move(bytes));
  }

  std::optional<Letter> poll() override {
    std::optional<Letter> letter = real_->poll();
    const Unmetered bookkeeping;
    counter_.note_poll(letter);
    if (letter) recording_.push_back({*letter, counter_.posts()});
    return letter;
  }

  Transport& transport() override { return real_->transport(); }
  bool close() noexcept override { return real_->close(); }

 private:
  std::unique_ptr<Peers> real_;
  Recording& recording_;
  PostCounter counter_;
};

class ReplayPeers final : public Peers {
 public:
  ReplayPeers(const Recording& recording, int size) : recording_(recording), size_(size) {}

  int rank() const override { return 0; }
  int size() const override { return size_; }

  void post(int peer, std::string /*bytes*/) override { counter_.note_post(peer); }

  std::optional<Letter> poll() override {
    std::optional<Letter> letter;
    if (next_ < recording_.size() && recording_[next_].posts_before <= counter_.posts())
      letter = recording_[next_++].letter;
    counter_.note_poll(letter);
    return letter;
  }

  Transport& transport() override { throw failure("a replay moves no weights"); }
  bool close() noexcept override { return true; }

 private:
  const Recording& recording_;
  int size_;
  PostCounter counter_;
  std::size_t next_ = 0;
};

}  // namespace tpload
