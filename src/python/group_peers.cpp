#include "python/group_peers.h"

#include <pybind11/stl.h>

#include "core/clock.h"

namespace tpload {
namespace {

/// All ranks poll one store, so the more of them there are, the less often each may ask.
constexpr double kPollSecondsPerRank = 50e-6;

/// For the calls that clean up, where an exception only means that it did not go well.
bool ends_well(const SharedObject& object, const char* method) noexcept {
  try {
    return in_python([&] { return object->attr(method)().cast<bool>(); });
  } catch (const std::exception&) {
    return false;
  }
}

py::list as_buffers(const std::vector<Message>& messages) {
  py::list buffers;
  for (const auto& [peer, data, bytes] : messages)
    buffers.append(py::make_tuple(peer, py::memoryview::from_memory(data, bytes)));
  return buffers;
}

class FutureExchange final : public Pending {
 public:
  explicit FutureExchange(SharedObject future) : future_(std::move(future)) {}

  bool done() override {
    return in_python([&] {
      if (!future_->attr("done")().cast<bool>()) return false;
      future_->attr("result")();
      return true;
    });
  }

 private:
  SharedObject future_;
};

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(SharedObject gloo) : gloo_(std::move(gloo)) {}

  std::string name() const override { return "gloo"; }

  /// Every rank must connect, even one that has nothing to send or to receive.
  void connect() {
    in_python([&] { gloo_->attr("connect")(); });
  }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    return std::make_unique<FutureExchange>(in_python(
        [&] { return share(gloo_->attr("exchange")(as_buffers(sends), as_buffers(receives))); }));
  }

  void finish() override {}
  bool abandon() noexcept override { return ends_well(gloo_, "abandon"); }

 private:
  SharedObject gloo_;
};

class GroupPeers final : public Peers {
 public:
  explicit GroupPeers(py::object link)
      : rank_(link.attr("rank").cast<int>()),
        size_(link.attr("size").cast<int>()),
        transport_(share(link.attr("gloo"))),
        link_(share(std::move(link))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void post(int peer, std::string bytes) override {
    in_python([&] { link_->attr("post")(peer, py::bytes(bytes)); });
  }

  std::optional<Letter> poll() override {
    if (now() < next_poll_) return std::nullopt;
    auto letter = in_python(
        [&] { return link_->attr("poll")().cast<std::optional<std::pair<int, std::string>>>(); });
    if (letter) return Letter{letter->first, std::move(letter->second)};
    next_poll_ = now() + (rank_ == 0 ? 1 : size_) * kPollSecondsPerRank;
    return std::nullopt;
  }

  Transport& transport() override {
    transport_.connect();
    return transport_;
  }

  bool close() noexcept override { return ends_well(link_, "close"); }

 private:
  int rank_;
  int size_;
  GlooTransport transport_;
  SharedObject link_;
  double next_poll_ = 0;
};

}  // namespace

std::unique_ptr<Peers> connect_group(py::object link) {
  return std::make_unique<GroupPeers>(std::move(link));
}

}  // namespace tpload
