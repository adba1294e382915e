#include "engine/engine.h"

#include "core/lists.h"

namespace tpload {
namespace {

/// A device must be polled; worker threads wake us themselves.
constexpr double kPollSeconds = 100e-6;
constexpr double kIdleSeconds = 20e-3;

int64_t most_copies_at_once(const Round& round) {
  int64_t scattered = 0;
  for (const Read& read : round.reads) {
    for (const Delivery& delivery : read.deliveries)
      scattered += (delivery.at ? 1 : 0) + (delivery.outbox_offset ? 1 : 0);
  }
  return std::max({scattered, std::ssize(round.receipts), std::ssize(round.relayed)});
}

}  // namespace

Engine::Engine(const Plan& plan, std::span<const Target> targets, const Parts& parts)
    : plan_(plan),
      targets_(targets),
      parts_(parts),
      factors_(parts.factor_bytes, std::ssize(parts.bounces)) {
  readers_.reserve(parts.bounces.size());
  for (const Bounce& bounce : parts.bounces)
    readers_.emplace_back(parts.files, factors_, parts.observer, targets, parts.device.is_host(),
                          bounce);
  allocate_staging();
}

Engine::~Engine() { parts_.pool.cancel(); }

void Engine::allocate_staging() {
  constexpr int64_t kPage = File::kDirectAlignment;
  Device& device = parts_.device;
  int64_t pinned = 0;
  int64_t outbox = 0;
  int64_t inbox = 0;
  int64_t copies = 0;
  int count = 0;
  for (const std::vector<Round>* rounds : {&plan_.local_rounds, &plan_.rounds}) {
    for (const Round& round : *rounds) {
      count = std::min(count + 1, StagingBudget::kLanes);
      outbox = std::max(outbox, round_up(round.outbox_bytes, kPage));
      inbox = std::max(inbox, round_up(std::max(round.inbox_bytes, round.landing_bytes), kPage));
      if (device.is_host()) continue;
      copies = std::max(copies, most_copies_at_once(round));
      if (parts_.resident != nullptr) {
        const Gathering gathering(round, *parts_.resident, targets_, nullptr);
        copies = std::max(copies, std::ssize(gathering.copies));
        continue;
      }
      pinned = std::max(pinned, round_up(Landing(round, readers_.front()).pinned_bytes(), kPage));
    }
  }
  if (count == 0) return;
  if (pinned > 0) host_staging_ = device.host_buffer(count * pinned);
  device_staging_ = device.device_buffer(count * (outbox + inbox));
  for (int lane = 0; lane < count; ++lane) {
    lanes_.push_back(
        {lane + 2, host_staging_.get() + lane * pinned, device_staging_.get() + lane * outbox,
         device_staging_.get() + count * outbox + lane * inbox, device.copier(copies)});
  }
}

void Engine::start() {
  for (Lane& lane : lanes_) {
    if (can_take_round()) advance(lane, false);
  }
}

void Engine::run(const std::function<void(const Status&)>& watch) {
  const double began_at = now();
  PendingPtr direct_reads =
      start_reads(plan_.direct_reads, nullptr, WorkerPool::Priority::background);
  parts_.device.prepare();
  const PendingPtr zeroing =
      parts_.device.zero(transformed(plan_.padding, [&](const Padding& each) {
        return targets_[each.slot].memory.narrowed(each.box);
      }));

  for (;;) {
    if (direct_reads && direct_reads->done()) {
      direct_reads = nullptr;
      parts_.timeline.add("read", began_at, 1);
    }
    const bool advanced = advance_lanes();
    const bool zeroed = is_done(zeroing);
    const bool reading = direct_reads || any_lane_at(Step::reading);
    const bool copying = !zeroed || any_lane_at(Step::uploading) || any_lane_at(Step::placing);
    const bool exchanging = any_lane_at(Step::exchanging);
    watch({bytes_read_, advanced, own_work(reading, copying)});
    if (advanced) continue;
    if (!reading && !copying && !exchanging) break;
    double pause = copying && !parts_.device.is_host() ? kPollSeconds : kIdleSeconds;
    if (exchanging) pause = std::min(pause, parts_.transport->poll_seconds());
    parts_.pool.wait(pause);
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

bool Engine::can_take_round() const {
  return next_local_round_ < plan_.local_rounds.size() || next_round_may_start();
}

/// A relay gets no lane until what it sends is in place, so it never holds up the reads.
bool Engine::next_round_may_start() const {
  if (next_round_ == plan_.rounds.size()) return false;
  const Round& round = plan_.rounds[next_round_];
  if (round.relayed.empty()) return true;
  const auto is_awaited = [&](const Lane& lane) {
    return lane.step != Step::done &&
           lane.round < (lane.is_local ? plan_.local_rounds.data() + round.local_rounds_awaited
                                       : plan_.rounds.data() + round.rounds_awaited);
  };
  return next_local_round_ >= round.local_rounds_awaited &&
         std::ranges::none_of(lanes_, is_awaited);
}

bool Engine::advance_lanes() {
  bool advanced = false;
  // Exchanges must start in the order of their rounds, on every rank.
  bool may_exchange = true;
  for (Lane& lane : lanes_) {
    while (lane.step != Step::done && advance(lane, may_exchange)) advanced = true;
    may_exchange &= lane.is_local || lane.step >= Step::exchanging;
  }
  while (can_take_round() && any_lane_at(Step::done)) {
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
      take_round(lane);
      enter(lane, Step::reading, start_reading(lane));
      break;
    case Step::reading:
      if (!lane.round->relayed.empty()) {
        enter(lane, Step::uploading, start_packing(lane));
      } else if (parts_.resident != nullptr) {
        enter(lane, Step::uploading, start_gathering(lane));
      } else {
        enter(lane, Step::uploading, parts_.device.is_host() ? nullptr : start_upload(lane));
      }
      break;
    case Step::uploading:
      enter(lane, lane.is_local ? Step::done : Step::ready, nullptr);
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

/// While local rounds are left, the others get no lane until the transport has started, and then
/// only half of them. So a rank's own bytes wait neither for NCCL nor for a slower rank.
void Engine::take_round(Lane& lane) {
  const auto exchanging = std::ranges::count_if(
      lanes_, [](const Lane& each) { return each.step != Step::done && !each.is_local; });
  const bool exchange_is_due = next_round_may_start() && 2 * exchanging < std::ssize(lanes_) &&
                               parts_.transport->own_work().empty();
  lane.is_local = next_local_round_ < plan_.local_rounds.size() && !exchange_is_due;
  lane.round =
      lane.is_local ? &plan_.local_rounds[next_local_round_++] : &plan_.rounds[next_round_++];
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

PendingPtr Engine::start_reading(Lane& lane) {
  if (parts_.resident != nullptr) return nullptr;
  if (!parts_.device.is_host()) return start_landing(lane);
  return start_reads(lane.round->reads, lane.outbox, WorkerPool::Priority::urgent);
}

PendingPtr Engine::start_gathering(Lane& lane) {
  Gathering gathering(*lane.round, *parts_.resident, targets_, lane.outbox);
  bytes_read_ += gathering.bytes;
  lane.lent = std::move(gathering.lent);
  return gathering.copies.empty() ? nullptr : lane.copier->run({}, std::move(gathering.copies));
}

PendingPtr Engine::start_landing(Lane& lane) {
  const std::span tasks = lane.landing.emplace(*lane.round, readers_.front()).tasks();
  return parts_.pool.run(
      tasks.size(), [this, tasks, pinned = lane.pinned](std::size_t index, int worker) {
        const auto& [reads, verbatim, offset] = tasks[index];
        Reader& reader = readers_[worker];
        bytes_read_ += verbatim.size() > 0 ? reader.run_verbatim(reads, verbatim, pinned + offset)
                                           : reader.run(reads, pinned + offset);
      });
}

/// One kernel then takes the rank's own parts to its tensors, and the others' to the outbox.
PendingPtr Engine::start_upload(const Lane& lane) {
  if (lane.round->reads.empty()) return nullptr;
  std::vector<Copy> copies;
  for (const Read& read : lane.round->reads) {
    const Memory landed{lane.inbox, View::dense(read.view.box, read.view.dtype, read.landing)};
    for (const auto& [box, at, outbox_offset] : read.deliveries) {
      const Memory part = landed.narrowed(box);
      if (at) copies.push_back(copy_into(read.slot, *at, part));
      if (outbox_offset)
        copies.push_back({part, {lane.outbox, View::dense(box, read.view.dtype, *outbox_offset)}});
    }
  }
  return lane.copier->run(lane.landing.value().uploads(lane.inbox, lane.pinned), std::move(copies));
}

PendingPtr Engine::start_packing(const Lane& lane) {
  std::vector<Copy> copies;
  for (const Receipt& part : lane.round->relayed) {
    if (lands_directly(part)) continue;
    copies.push_back(
        {targets_[part.slot].memory.narrowed(part.view.box), {lane.outbox, part.view}});
  }
  return copies.empty() ? nullptr : lane.copier->run({}, std::move(copies));
}

bool Engine::lands_directly(const Receipt& receipt) const {
  const View& whole = targets_[receipt.slot].memory.view;
  return receipt.sole_of && whole.dtype == receipt.view.dtype &&
         whole.narrowed(receipt.view.box).is_dense();
}

PendingPtr Engine::start_exchange(const Lane& lane) {
  if (lane.round->sends.empty() && lane.round->receives.empty()) return nullptr;
  const auto messages = [](const std::vector<Transfer>& transfers, std::byte* box) {
    return transformed(transfers, [&](const Transfer& each) {
      return Message{each.peer, box + each.offset, each.bytes};
    });
  };
  std::vector<Message> receives = messages(lane.round->receives, lane.inbox);
  std::vector<Message> sends = messages(lane.round->sends, lane.outbox);
  const auto skip_staging = [&](std::span<const Receipt> parts, std::vector<Message>& list) {
    for (const Receipt& part : parts) {
      if (lands_directly(part))
        list[part.sole_of.value()].data = targets_[part.slot].memory.narrowed(part.view.box).data();
    }
  };
  skip_staging(lane.round->receipts, receives);
  skip_staging(lane.round->relayed, sends);
  for (Message& send : sends) {
    if (const auto lent = lane.lent.find(send.data - lane.outbox); lent != lane.lent.end())
      send.data = lent->second;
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
  copies.reserve(lane.round->receipts.size());
  for (const Receipt& receipt : lane.round->receipts) {
    if (parts_.observer != nullptr && parts_.device.is_host())
      parts_.observer->on_receipt(targets_[receipt.slot], receipt.view.box);
    if (lands_directly(receipt)) continue;
    copies.push_back(copy_into(receipt.slot, receipt.view.box.origin, {lane.inbox, receipt.view}));
  }
  return copies.empty() ? nullptr : lane.copier->run({}, std::move(copies));
}

}  // namespace tpload
