#include "engine/engine.h"

#include <array>
#include <set>

namespace tpload {
namespace {

/// Devices and networks must be polled; worker threads wake us themselves.
constexpr double kPollSeconds = 100e-6;
constexpr double kIdleSeconds = 20e-3;

}  // namespace

Engine::Engine(const Plan& plan, std::span<const Target> targets, const Parts& parts,
               int64_t bounce_bytes)
    : plan_(plan), targets_(targets), parts_(parts) {
  for (int worker = 0; worker < parts.pool.size(); ++worker) {
    readers_.emplace_back(parts.files, parts.observer, targets, parts.device.is_host(),
                          bounce_bytes);
  }
  allocate_staging();
}

Engine::~Engine() { parts_.pool.cancel(); }

void Engine::allocate_staging() {
  int64_t outbox = 0;
  int64_t inbox = 0;
  for (const Round& round : plan_.rounds) {
    outbox = std::max(outbox, round_up(round.outbox_bytes, 4 * kKiB));
    inbox = std::max(inbox, round_up(round.inbox_bytes, 4 * kKiB));
  }
  const int count = std::min(StagingBudget::kLanes, static_cast<int>(plan_.rounds.size()));
  if (count == 0) return;
  Device& device = parts_.device;
  device_staging_ = device.device_buffer(count * (outbox + inbox));
  host_staging_ =
      device.is_host() || outbox == 0 ? device_staging_ : device.host_buffer(count * outbox);
  for (int lane = 0; lane < count; ++lane) {
    lanes_.push_back({lane + 2, host_staging_.get() + lane * outbox,
                      device_staging_.get() + lane * outbox,
                      device_staging_.get() + count * outbox + lane * inbox});
  }
}

void Engine::prepare_device() {
  std::set<std::pair<DType, DType>> copies;
  for (const Round& round : plan_.rounds) {
    for (const Read& read : round.reads)
      copies.emplace(read.view.dtype, targets_[read.slot].memory.view.dtype);
    for (const Receive& receive : round.receives) {
      copies.emplace(receive.view.dtype, targets_[receive.slot].memory.view.dtype);
    }
  }
  parts_.device.prepare({copies.begin(), copies.end()});
}

void Engine::run(const std::function<void(const Status&)>& watch) {
  const double start = now();
  // The first rounds' reads go ahead of all else, since other ranks wait for them.
  for (Lane& lane : lanes_) advance(lane, false);
  PendingPtr direct_reads =
      start_reads(plan_.direct_reads, nullptr, WorkerPool::Priority::background);
  prepare_device();
  std::vector<Memory> padding;
  for (const auto& [slot, box] : plan_.padding)
    padding.push_back(targets_[slot].memory.narrowed(box));
  const PendingPtr zeroing = parts_.device.zero(std::move(padding));

  for (;;) {
    const bool advanced = advance_lanes();
    if (direct_reads && direct_reads->done()) {
      direct_reads = nullptr;
      parts_.timeline.add("read", start, 1);
    }
    const bool zeroed = is_done(zeroing);
    const bool reading = direct_reads || any_lane_at(Step::reading);
    const bool copying = !zeroed || any_lane_at(Step::uploading) || any_lane_at(Step::placing);
    const bool exchanging = any_lane_at(Step::exchanging);
    watch({bytes_read_, advanced, reading ? "reading" : copying ? "copying to its device" : ""});
    if (advanced) continue;
    if (!reading && !copying && !exchanging) break;
    parts_.pool.wait(exchanging || (copying && !parts_.device.is_host()) ? kPollSeconds
                                                                         : kIdleSeconds);
  }
  parts_.files.check_unchanged();
}

bool Engine::any_lane_at(Step step) const {
  return std::ranges::any_of(lanes_, [&](const Lane& lane) { return lane.step == step; });
}

bool Engine::advance_lanes() {
  bool advanced = false;
  // Exchanges must start in the order of their rounds, on every rank.
  bool may_exchange = true;
  for (Lane& lane : lanes_) {
    while (lane.step != Step::done && advance(lane, may_exchange)) advanced = true;
    may_exchange &= lane.step >= Step::exchanging;
  }
  while (next_round_ < plan_.rounds.size() && any_lane_at(Step::done)) {
    const auto idle = std::ranges::find(lanes_, Step::done, &Lane::step);
    std::rotate(idle, idle + 1, lanes_.end());
    advanced |= advance(lanes_.back(), false);
  }
  return advanced;
}

bool Engine::advance(Lane& lane, bool may_exchange) {
  if (!is_done(lane.pending) || (lane.step == Step::ready && !may_exchange)) return false;
  switch (lane.step) {
    case Step::done:
      lane.round = &plan_.rounds[next_round_++];
      enter(lane, Step::reading,
            start_reads(lane.round->reads, lane.host_outbox, WorkerPool::Priority::urgent));
      break;
    case Step::reading: {
      const int64_t bytes = parts_.device.is_host() ? 0 : lane.round->outbox_bytes;
      enter(lane, Step::uploading,
            bytes > 0 ? parts_.device.upload(lane.outbox, lane.host_outbox, bytes) : nullptr);
      break;
    }
    case Step::uploading:
      enter(lane, Step::ready, nullptr);
      break;
    case Step::ready:
      enter(lane, Step::exchanging, start_exchange(lane));
      break;
    case Step::exchanging:
      enter(lane, Step::placing, start_placing(lane));
      break;
    case Step::placing:
      enter(lane, Step::done, nullptr);
      break;
  }
  return true;
}

void Engine::enter(Lane& lane, Step step, PendingPtr pending) {
  constexpr std::array<const char*, 5> kPhaseOfStep{"read", "upload", "", "exchange", "place"};
  if (lane.pending)
    parts_.timeline.add(kPhaseOfStep[static_cast<std::size_t>(lane.step)], lane.since, lane.track);
  lane.step = step;
  lane.since = now();
  lane.pending = std::move(pending);
}

PendingPtr Engine::start_reads(std::span<const Read> reads, std::byte* outbox,
                               WorkerPool::Priority priority) {
  auto runs = readers_.front().group(reads);
  const std::size_t count = runs.size();
  return parts_.pool.run(
      count,
      [this, outbox, all = std::move(runs)](std::size_t index, int worker) {
        bytes_read_ += readers_[worker].run(all[index], outbox);
      },
      priority);
}

bool Engine::lands_directly(const Receive& receive) const {
  const View place = targets_[receive.slot].memory.view.narrowed(receive.view.box);
  return place.dtype == receive.view.dtype && place.is_dense();
}

PendingPtr Engine::start_exchange(const Lane& lane) {
  if (lane.round->sends.empty() && lane.round->receives.empty()) return nullptr;
  std::vector<Message> sends;
  for (const auto& [peer, offset, bytes] : lane.round->sends)
    sends.push_back({peer, lane.outbox + offset, bytes});
  std::vector<Message> receives;
  for (const Receive& receive : lane.round->receives) {
    const Memory place = lands_directly(receive)
                             ? targets_[receive.slot].memory.narrowed(receive.view.box)
                             : Memory{lane.inbox, receive.view};
    receives.push_back({receive.peer, place.data(), receive.view.bytes()});
  }
  return parts_.transport->exchange(std::move(sends), std::move(receives));
}

Copy Engine::copy_into(int slot, const Dims& at, const Memory& from) const {
  const Target& target = targets_[slot];
  return {from, target.part(at, from.view.box.shape),
          target.must_stay_finite ? target.name : nullptr};
}

PendingPtr Engine::start_placing(const Lane& lane) {
  std::vector<Copy> copies;
  for (const Receive& receive : lane.round->receives) {
    if (lands_directly(receive)) continue;
    copies.push_back(copy_into(receive.slot, receive.view.box.origin, {lane.inbox, receive.view}));
  }
  // On the host, the readers have placed this rank's own parts already.
  for (const Read& read : parts_.device.is_host() ? std::span<const Read>() : lane.round->reads) {
    for (const auto& [box, at, offset] : read.deliveries) {
      if (!at || !offset) continue;
      copies.push_back(
          copy_into(read.slot, *at, {lane.outbox, View::dense(box, read.view.dtype, *offset)}));
    }
  }
  return copies.empty() ? nullptr : parts_.device.place(std::move(copies));
}

}  // namespace tpload
