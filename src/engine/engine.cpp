#include "engine/engine.h"

#include <array>
#include <set>

namespace tpload {
namespace {

/// Devices and networks must be polled; worker threads wake us themselves.
constexpr double kPollSeconds = 100e-6;
constexpr double kIdleSeconds = 20e-3;

}  // namespace

Engine::Engine(const Plan& plan, std::span<const Target> targets, const Parts& parts)
    : plan_(plan), targets_(targets), parts_(parts) {
  readers_.reserve(parts.bounces.size());
  for (const Bounce& bounce : parts.bounces)
    readers_.emplace_back(parts.files, parts.observer, targets, parts.device.is_host(), bounce);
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
  // Kernels need loading ahead only where one could wait on a blocked exchange.
  if (!plan_.job_exchanges) return parts_.device.prepare({});
  std::set<std::pair<DType, DType>> copies;
  for (const Round& round : plan_.rounds) {
    for (const Read& read : round.reads)
      copies.emplace(read.view.dtype, targets_[read.slot].memory.view.dtype);
    for (const Receipt& receipt : round.receipts)
      copies.emplace(receipt.view.dtype, targets_[receipt.slot].memory.view.dtype);
  }
  parts_.device.prepare({copies.begin(), copies.end()});
}

void Engine::start() {
  for (Lane& lane : lanes_) advance(lane, false);
}

void Engine::run(const std::function<void(const Status&)>& watch) {
  const double began_at = now();
  PendingPtr direct_reads =
      start_reads(plan_.direct_reads, nullptr, WorkerPool::Priority::background);
  prepare_device();
  std::vector<Memory> padding;
  padding.reserve(plan_.padding.size());
  for (const auto& [slot, box] : plan_.padding)
    padding.push_back(targets_[slot].memory.narrowed(box));
  const PendingPtr zeroing = parts_.device.zero(std::move(padding));

  for (;;) {
    const bool advanced = advance_lanes();
    if (direct_reads && direct_reads->done()) {
      direct_reads = nullptr;
      parts_.timeline.add("read", began_at, 1);
    }
    const bool zeroed = is_done(zeroing);
    const bool reading = direct_reads || any_lane_at(Step::reading);
    const bool copying = !zeroed || any_lane_at(Step::uploading) || any_lane_at(Step::placing);
    const bool exchanging = any_lane_at(Step::exchanging);
    watch({bytes_read_, advanced, own_work(reading, copying)});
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

std::string_view Engine::own_work(bool reading, bool copying) const {
  if (reading) return "reading";
  if (copying) return "copying to its device";
  return parts_.transport != nullptr && any_lane_at(Step::exchanging) ? parts_.transport->own_work()
                                                                      : "";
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

bool Engine::lands_directly(const Receipt& receipt) const {
  const View& whole = targets_[receipt.slot].memory.view;
  return receipt.sole_of && whole.dtype == receipt.view.dtype &&
         whole.narrowed(receipt.view.box).is_dense();
}

PendingPtr Engine::start_exchange(const Lane& lane) {
  if (lane.round->sends.empty() && lane.round->receives.empty()) return nullptr;
  const auto messages = [](const std::vector<Transfer>& transfers, std::byte* box) {
    std::vector<Message> all;
    all.reserve(transfers.size());
    for (const auto& [peer, offset, bytes] : transfers) all.push_back({peer, box + offset, bytes});
    return all;
  };
  std::vector<Message> receives = messages(lane.round->receives, lane.inbox);
  for (const Receipt& receipt : lane.round->receipts) {
    if (!receipt.sole_of || !lands_directly(receipt)) continue;
    receives[*receipt.sole_of].data =
        targets_[receipt.slot].memory.narrowed(receipt.view.box).data();
  }
  return parts_.transport->exchange(messages(lane.round->sends, lane.outbox), std::move(receives));
}

Copy Engine::copy_into(int slot, const Dims& at, const Memory& from) const {
  const Target& target = targets_[slot];
  return {from, target.part(at, from.view.box.shape),
          target.must_stay_finite ? target.name : nullptr};
}

PendingPtr Engine::start_placing(const Lane& lane) {
  std::vector<Copy> copies;
  copies.reserve(lane.round->receipts.size());
  for (const Receipt& receipt : lane.round->receipts) {
    if (lands_directly(receipt)) continue;
    copies.push_back(copy_into(receipt.slot, receipt.view.box.origin, {lane.inbox, receipt.view}));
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
