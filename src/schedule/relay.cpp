#include "schedule/relay.h"

#include "schedule/rounds.h"

namespace tpload {
namespace {

/// Large parts come first, in a message each, so that they can go from tensor to tensor.
void lay_out_parcel(std::vector<Receipt>& parts) {
  int64_t filled = 0;
  for (const bool large : {true, false}) {
    for (Receipt& part : parts) {
      if (part.sole_of.has_value() == large)
        part.view.offset = take_room(filled, part.view.bytes());
    }
  }
}

std::vector<Transfer> messages_of_parcel(std::span<const Receipt> parts, int peer) {
  std::vector<Transfer> messages;
  std::optional<Transfer> pack;
  for (const auto& [slot, view, sole_of] : parts) {
    if (sole_of) {
      messages.push_back({peer, view.offset, view.bytes()});
    } else {
      if (!pack) pack = {peer, view.offset};
      pack->bytes = view.offset + view.bytes() - pack->offset;
    }
  }
  if (pack) messages.push_back(*pack);
  return messages;
}

}  // namespace

Relay::Relay(const PlanRequest& request, int rank)
    : request_(request), mesh_(request.mesh), rank_(rank), parcels_(request.teams()) {}

void Relay::add(const Portion& portion, std::size_t local_rounds) {
  const Demand& demand = request_.demands[portion.slot];
  if (request_.teams() == 1 || !demand.in_stage_of(mesh_, rank_)) return;
  const auto add_window = [&](const View& window) {
    add_part(portion.slot, View::dense(window.box, window.dtype), local_rounds,
             parcels_[portion.team]);
  };
  for (const Share& share : demand.slicing->near(portion.view.box)) {
    const Share::Holder* holder = share.holder(mesh_.tp_index_of(rank_));
    if (holder == nullptr) continue;
    const std::optional<Box> box = intersect(share.box, portion.view.box);
    if (!box) continue;
    const Box own{translated(box->origin, share.box.origin, holder->at), box->shape};
    for_each_window(View::dense(own, demand.dtype), request_.budget.chunk, std::cref(add_window));
  }
}

void Relay::add_part(int slot, const View& part, std::size_t local_rounds,
                     std::vector<Parcel>& parcels) {
  const int64_t bytes = round_up(part.bytes(), kStagingAlignment);
  const auto has_room = [&](const Parcel& parcel) {
    return parcel.bytes + bytes <= request_.budget.box &&
           std::ssize(parcel.parts) < kMostPartsInRound &&
           parcel.large_parts < std::size_t{kMostMessagesInRound};
  };
  if (parcels.empty() || !has_room(parcels.back())) {
    if (!parcels.empty()) parcels.back().parts.shrink_to_fit();
    parcels.emplace_back();
  }
  Parcel& parcel = parcels.back();
  Receipt& receipt = parcel.parts.emplace_back(Receipt{slot, part});
  if (part.bytes() > request_.budget.largest_packed) receipt.sole_of = parcel.large_parts++;
  parcel.bytes += bytes;
  parcel.local_rounds = local_rounds;
}

/// Null if that team has fewer.
Relay::Parcel* Relay::parcel_from(int hops_back, std::size_t lap) {
  const int teams = request_.teams();
  std::vector<Parcel>& parcels = parcels_[(request_.team_of(rank_) + teams - hops_back) % teams];
  if (lap >= parcels.size()) return nullptr;
  lay_out_parcel(parcels[lap].parts);
  return &parcels[lap];
}

void Relay::finish(Plan& plan) {
  std::size_t laps = 0;
  for (const std::vector<Parcel>& parcels : parcels_) laps = std::max(laps, parcels.size());
  in_hand_.resize(laps);
  for (std::size_t lap = 0; Parcel* own = parcel_from(0, lap); ++lap) {
    in_hand_[lap] = {plan.own_parcels.emplace_back(std::move(own->parts)), own->bytes,
                     plan.rounds.size(), own->local_rounds};
  }
  plan.rounds.reserve(plan.rounds.size() + laps * (request_.teams() - 1));
  // A hop waits for the one before it, so as many laps run side by side as there are lanes.
  int64_t number = kFirstRelayRound;
  for (std::size_t first = 0; first < laps; first += StagingBudget::kLanes) {
    const std::size_t end = std::min(first + StagingBudget::kLanes, laps);
    for (int hop = 1; hop < request_.teams(); ++hop) {
      for (std::size_t lap = first; lap < end; ++lap) add_round(number++, hop, lap, plan);
    }
  }
}

void Relay::add_round(int64_t number, int hop, std::size_t lap, Plan& plan) {
  const InHand sent = std::exchange(in_hand_[lap], {});
  Parcel* received = parcel_from(hop, lap);
  if (sent.parts.empty() && received == nullptr) return;
  Round& round = plan.rounds.emplace_back(
      Round{.number = number,
            .sends = messages_of_parcel(sent.parts, (rank_ + mesh_.seats()) % mesh_.size()),
            .outbox_bytes = sent.bytes,
            .relayed = sent.parts,
            .rounds_awaited = sent.rounds,
            .local_rounds_awaited = sent.local_rounds});
  for (const Receipt& part : sent.parts) plan.bytes_sent += part.view.bytes();
  if (received == nullptr) return;
  round.receipts = std::move(received->parts);
  round.receives =
      messages_of_parcel(round.receipts, (rank_ + mesh_.size() - mesh_.seats()) % mesh_.size());
  round.inbox_bytes = received->bytes;
  in_hand_[lap] = {round.receipts, received->bytes, plan.rounds.size()};
}

}  // namespace tpload
