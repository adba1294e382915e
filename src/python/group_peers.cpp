#include "python/group_peers.h"

#include "core/clock.h"

namespace tpload {
namespace {

/// All ranks poll one store, so the more of them there are, the less often each may ask.
constexpr double kPollSecondsPerRank = 50e-6;

/// Letters come in bursts. Between them, as while weights move, asking often only takes a core.
constexpr double kLongestPauseSeconds = 5e-3;
constexpr double kPausePerQuietSecond = 0.125;

/// For the calls that clean up, where an exception only means that it did not go well.
bool ends_well(const SharedObject& object, const char* method) noexcept {
  try {
    return in_python([&] { return nb::cast<bool>(object->attr(method)()); });
  } catch (const std::exception&) {
    return false;
  }
}

nb::list as_buffers(const std::vector<Message>& messages) {
  nb::list buffers;
  for (const auto& [peer, data, bytes] : messages) {
    const nb::ndarray<nb::memview, std::uint8_t, nb::device::cpu> view(
        data, {static_cast<std::size_t>(bytes)});
    buffers.append(nb::make_tuple(peer, nb::cast(view, nb::rv_policy::reference)));
  }
  return buffers;
}

/// Throws what the future's work raised.
bool has_ended(const SharedObject& future) {
  return in_python([&] {
    if (!nb::cast<bool>(future->attr("done")())) return false;
    future->attr("result")();
    return true;
  });
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(SharedObject gloo) : gloo_(std::move(gloo)) {}

  std::string name() const override { return "gloo"; }

  /// Its own threads move the bytes, and a poll takes the GIL from them.
  double poll_seconds() const override { return 1e-3; }

  /// Every rank must connect, even one that has nothing to send or to receive.
  void connect() {
    in_python([&] { gloo_->attr("connect")(); });
  }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    const SharedObject future = in_python(
        [&] { return share(gloo_->attr("exchange")(as_buffers(sends), as_buffers(receives))); });
    return pending_until([future] { return has_ended(future); });
  }

  void finish() override {}
  bool abandon() noexcept override { return ends_well(gloo_, "abandon"); }

 private:
  SharedObject gloo_;
};

class GroupPeers final : public Peers {
 public:
  explicit GroupPeers(nb::object link)
      : rank_(nb::cast<int>(link.attr("rank"))),
        size_(nb::cast<int>(link.attr("size"))),
        transport_(share(link.attr("gloo"))),
        link_(share(std::move(link))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void post(int peer, std::string bytes) override {
    active_at_ = now();
    next_poll_ = std::min(next_poll_, active_at_ + shortest_pause());
    in_python([&] { link_->attr("post")(peer, nb::bytes(bytes.data(), bytes.size())); });
  }

  std::optional<Letter> poll() override {
    if (now() < next_poll_) return std::nullopt;
    auto letter = in_python([&]() -> std::optional<Letter> {
      const nb::object got = link_->attr("poll")();
      if (got.is_none()) return std::nullopt;
      return Letter{nb::cast<int>(got[0]), from_bytes(nb::bytes(got[1]))};
    });
    if (letter) {
      active_at_ = now();
      return letter;
    }
    const double pause =
        std::min((now() - active_at_) * kPausePerQuietSecond, kLongestPauseSeconds);
    next_poll_ = now() + std::max(pause, shortest_pause());
    return std::nullopt;
  }

  Transport& transport() override {
    transport_.connect();
    return transport_;
  }

  bool close() noexcept override { return ends_well(link_, "close"); }

 private:
  double shortest_pause() const { return (rank_ == 0 ? 1 : size_) * kPollSecondsPerRank; }

  int rank_;
  int size_;
  GlooTransport transport_;
  SharedObject link_;
  double next_poll_ = 0;
  double active_at_ = now();
};

}  // namespace

std::unique_ptr<Peers> connect_group(nb::object link) {
  return std::make_unique<GroupPeers>(std::move(link));
}

}  // namespace tpload
