#include "schedule/rounds.h"

#include <utility>

namespace tpload {

Route route_of(const PlanRequest& request, const Chunk& chunk, const Region& region) {
  if (!request.exchange) return {};
  const Mesh mesh = request.team();
  const Demand& demand = request.demands[chunk.slot];
  const auto& holders = region.share->holders;
  const int64_t seats = std::ssize(demand.stages) * std::ssize(holders);
  const bool reader_holds = demand.holder(mesh, *region.share, chunk.reader) != nullptr;
  Route route{seats * mesh.dp - (reader_holds ? 1 : 0)};
  if (route.receivers == 0 || demand.stages.size() > 1 ||
      chunk.bytes(region) > request.budget.largest_packed) {
    return route;
  }
  if (seats == 1) {
    route.pack = Pack{mesh.seat(demand.stages.front(), holders.front().tp_index)};
  } else if (seats == mesh.tp) {
    route.pack = Pack{mesh.seat(demand.stages.front(), 0), mesh.tp};
  }
  return route;
}

void RoundKeeper::Charge::add(const Charge& other) {
  bytes += other.bytes;
  messages += other.messages;
  parts += other.parts;
}

int64_t RoundKeeper::Cursor::first_round_with_room(const Charge& charge, int64_t capacity) const {
  const bool fits = used.bytes + charge.bytes <= capacity &&
                    used.messages + charge.messages <= kMostMessagesInRound &&
                    used.parts + charge.parts <= kMostPartsInRound;
  return fits || used.bytes == 0 ? round : round + 1;
}

void RoundKeeper::Cursor::add(int64_t to_round, const Charge& charge) {
  if (to_round != round) *this = {to_round, {}};
  used.add(charge);
}

RoundKeeper::RoundKeeper(const PlanRequest& request)
    : request_(request),
      outboxes_(request.team().size()),
      inboxes_(request.mesh.seats()),
      inbox_charges_(request.mesh.seats()) {}

std::optional<int64_t> RoundKeeper::reserve(const Chunk& chunk) {
  Charge outbox;
  for (const Region& region : chunk.regions) {
    const Route route = route_of(request_, chunk, region);
    if (route.receivers == 0) continue;
    // Packs add at most two messages for each peer, whatever they hold.
    const Charge each{chunk.staged_bytes(region), route.pack ? 0 : 1,
                      request_.stage_everything ? 1 : 0};
    outbox.add({each.bytes, each.messages * route.receivers});
    charge_inboxes(chunk, region, each);
  }
  if (outbox.bytes == 0) return std::nullopt;
  if (request_.stage_everything) {
    // The whole chunk lands in a box of the same size first.
    outbox.bytes = std::max(outbox.bytes, round_up(chunk.view.bytes(), kStagingAlignment));
    outbox.parts = std::ssize(chunk.regions);
  }

  const int64_t capacity = request_.budget.box;
  Cursor& readers_outbox = outboxes_[chunk.reader % outboxes_.size()];
  int64_t number = readers_outbox.first_round_with_room(outbox, capacity);
  for (const int seat : charged_seats_)
    number = std::max(number, inboxes_[seat].first_round_with_room(inbox_charges_[seat], capacity));
  readers_outbox.add(number, outbox);
  for (const int seat : charged_seats_)
    inboxes_[seat].add(number, std::exchange(inbox_charges_[seat], {}));
  charged_seats_.clear();
  return number;
}

void RoundKeeper::charge_inboxes(const Chunk& chunk, const Region& region, const Charge& charge) {
  any_exchange_ = true;
  const Mesh mesh = request_.team();
  request_.demands[chunk.slot].for_each_seat(mesh, *region.share, [&](int seat) {
    if (mesh.dp == 1 && seat == mesh.seat_of(chunk.reader)) return;
    Charge& total = inbox_charges_[seat];
    if (total.bytes == 0) charged_seats_.push_back(seat);
    total.add(charge);
  });
}

}  // namespace tpload
