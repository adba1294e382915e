#include "plan/rounds.h"

#include <utility>

namespace tpload {
namespace {

/// Keeps a round within what one NCCL group handles well.
constexpr int64_t kMostMessagesInRound = 1024;

}  // namespace

Route route_of(const PlanRequest& request, const Chunk& chunk, const Region& region) {
  if (!request.exchange) return {0, request.stage_everything};
  const Mesh& mesh = request.mesh;
  const Demand& demand = request.demands[chunk.slot];
  const int64_t seats = std::ssize(demand.stages) * std::ssize(region.share->holders);
  const bool reader_holds = demand.holder(mesh, *region.share, chunk.reader) != nullptr;
  Route route{seats * mesh.dp - (reader_holds ? 1 : 0)};
  route.staged = route.receivers > 0 || request.stage_everything;
  if (route.receivers > 0 && seats == 1 && chunk.bytes(region) <= request.budget.largest_packed) {
    route.pack = mesh.seat(demand.stages.front(), region.share->holders.front().tp_index);
  }
  return route;
}

int64_t RoundKeeper::Cursor::first_round_with_room(const Charge& charge, int64_t capacity) const {
  const bool fits = used.bytes + charge.bytes <= capacity &&
                    used.messages + charge.messages <= kMostMessagesInRound;
  return fits || used.bytes == 0 ? round : round + 1;
}

void RoundKeeper::Cursor::add(int64_t to_round, const Charge& charge) {
  if (to_round != round) *this = {to_round, {}};
  used.bytes += charge.bytes;
  used.messages += charge.messages;
}

RoundKeeper::RoundKeeper(const PlanRequest& request)
    : request_(request),
      outboxes_(request.mesh.size()),
      inboxes_(request.mesh.seats()),
      inbox_charges_(request.mesh.seats()) {}

std::optional<int64_t> RoundKeeper::reserve(const Chunk& chunk) {
  Charge outbox;
  for (const Region& region : chunk.regions) {
    const Route route = route_of(request_, chunk, region);
    if (!route.staged) continue;
    // Packs add at most one message for each peer, whatever they hold.
    const Charge each{chunk.staged_bytes(region), route.pack < 0 ? 1 : 0};
    outbox = {outbox.bytes + each.bytes, outbox.messages + each.messages * route.receivers};
    if (route.receivers > 0) charge_inboxes(chunk, region, each);
  }
  if (outbox.bytes == 0) return std::nullopt;

  const int64_t capacity = request_.budget.box;
  int64_t number = outboxes_[chunk.reader].first_round_with_room(outbox, capacity);
  for (const int seat : charged_seats_)
    number = std::max(number, inboxes_[seat].first_round_with_room(inbox_charges_[seat], capacity));
  outboxes_[chunk.reader].add(number, outbox);
  for (const int seat : charged_seats_)
    inboxes_[seat].add(number, std::exchange(inbox_charges_[seat], {}));
  charged_seats_.clear();
  return number;
}

void RoundKeeper::charge_inboxes(const Chunk& chunk, const Region& region, const Charge& charge) {
  any_exchange_ = true;
  const Mesh& mesh = request_.mesh;
  request_.demands[chunk.slot].for_each_seat(mesh, *region.share, [&](int seat) {
    if (mesh.dp == 1 && seat == chunk.reader) return;
    Charge& total = inbox_charges_[seat];
    if (total.bytes == 0) charged_seats_.push_back(seat);
    total = {total.bytes + charge.bytes, total.messages + charge.messages};
  });
}

}  // namespace tpload
