#include "plan/plan.h"

#include <map>
#include <utility>

#include "plan/chunks.h"

namespace tpload {
namespace {

/// Keeps a round of many small tensors within what one NCCL group handles well.
constexpr int64_t kMostMessagesInRound = 1024;

struct Charge {
  int64_t bytes = 0;
  int64_t messages = 0;
};

/// How far an outbox or an inbox is filled, in the latest round that uses it.
struct BoxCursor {
  int64_t round = 0;
  Charge used;

  int64_t first_round_with_room(const Charge& charge, int64_t capacity) const {
    const bool fits = used.bytes + charge.bytes <= capacity &&
                      used.messages + charge.messages <= kMostMessagesInRound;
    return fits || used.bytes == 0 ? round : round + 1;
  }

  void add(int64_t to_round, const Charge& charge) {
    if (to_round != round) *this = {to_round, {}};
    used.bytes += charge.bytes;
    used.messages += charge.messages;
  }
};

/// Follows every rank's staging to give each chunk a round, and writes down one rank's part. The
/// replicas of a seat receive alike, so one cursor stands for all their inboxes.
class Scheduler {
 public:
  Scheduler(const PlanRequest& request, int rank)
      : request_(request),
        mesh_(request.mesh),
        rank_(rank),
        outboxes_(mesh_.size()),
        inboxes_(mesh_.seats()),
        inbox_charges_(mesh_.seats()) {}

  void add(const Chunk& chunk) {
    Charge outbox;
    for (const Region& region : chunk.regions) {
      const int64_t receivers = count_receivers(chunk, region);
      if (receivers == 0 && !request_.stage_everything) continue;
      const int64_t bytes = round_up(chunk.bytes(region), kStagingAlignment);
      outbox = {outbox.bytes + bytes, outbox.messages + std::max<int64_t>(receivers, 1)};
      if (receivers > 0) charge_inboxes(chunk, region, bytes);
    }
    if (outbox.bytes == 0) {
      if (chunk.reader == rank_) plan_.direct_reads.push_back(read_of(chunk, nullptr));
      return;
    }
    const int64_t number = reserve_round(chunk.reader, outbox);
    if (chunk.reader == rank_) {
      Round& round = rounds_[number];
      round.reads.push_back(read_of(chunk, &round));
    } else {
      add_receives(chunk, number);
    }
  }

  Plan finish() {
    for (auto& [number, round] : rounds_) {
      round.number = number;
      plan_.rounds.push_back(std::move(round));
    }
    for (int slot = 0; slot < std::ssize(request_.demands); ++slot) {
      const auto& padding = request_.demands[slot].slicing->padding[mesh_.tp_index_of(rank_)];
      if (padding && in_stage(slot, rank_)) plan_.padding.push_back({slot, *padding});
    }
    return std::move(plan_);
  }

 private:
  bool in_stage(int slot, int rank) const {
    return std::ranges::binary_search(request_.demands[slot].stages, mesh_.stage_of(rank));
  }

  /// Where a region lands in a rank's tensor, if that rank holds it.
  std::optional<Dims> landing(const Chunk& chunk, const Region& region, int rank) const {
    const Share::Holder* holder = region.share->holder(mesh_.tp_index_of(rank));
    if (holder == nullptr || !in_stage(chunk.slot, rank)) return std::nullopt;
    return translated(region.box.origin, region.share->box.origin, holder->at);
  }

  int64_t count_receivers(const Chunk& chunk, const Region& region) const {
    if (!request_.exchange) return 0;
    const bool reader_holds = in_stage(chunk.slot, chunk.reader) &&
                              region.share->holder(mesh_.tp_index_of(chunk.reader)) != nullptr;
    const int64_t stages = std::ssize(request_.demands[chunk.slot].stages);
    return stages * std::ssize(region.share->holders) * mesh_.dp - (reader_holds ? 1 : 0);
  }

  void charge_inboxes(const Chunk& chunk, const Region& region, int64_t bytes) {
    plan_.job_exchanges = true;
    request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
      if (mesh_.dp == 1 && seat == chunk.reader) return;
      Charge& charge = inbox_charges_[seat];
      if (charge.messages++ == 0) charged_seats_.push_back(seat);
      charge.bytes += bytes;
    });
  }

  /// The first round in which the reader and all its receivers have room.
  int64_t reserve_round(int reader, const Charge& outbox) {
    const int64_t capacity = request_.budget.box;
    int64_t number = outboxes_[reader].first_round_with_room(outbox, capacity);
    for (const int seat : charged_seats_) {
      number =
          std::max(number, inboxes_[seat].first_round_with_room(inbox_charges_[seat], capacity));
    }
    outboxes_[reader].add(number, outbox);
    for (const int seat : charged_seats_)
      inboxes_[seat].add(number, std::exchange(inbox_charges_[seat], {}));
    charged_seats_.clear();
    return number;
  }

  /// `round` is null if nothing of the chunk is staged.
  Read read_of(const Chunk& chunk, Round* round) {
    Read read{chunk.slot, chunk.piece, chunk.view};
    plan_.bytes_read += chunk.bytes_read();
    for (const Region& region : chunk.regions) {
      Delivery& delivery =
          read.deliveries.emplace_back(Delivery{region.box, landing(chunk, region, rank_)});
      const bool sent = count_receivers(chunk, region) > 0;
      if (round == nullptr || (!sent && !request_.stage_everything)) continue;
      delivery.outbox_offset = round->outbox_bytes;
      if (sent) add_sends(chunk, region, *round);
      round->outbox_bytes += round_up(chunk.bytes(region), kStagingAlignment);
    }
    return read;
  }

  void add_sends(const Chunk& chunk, const Region& region, Round& round) {
    request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
      for (int peer = seat; peer < mesh_.size(); peer += mesh_.seats()) {
        if (peer == rank_) continue;
        round.sends.push_back({peer, round.outbox_bytes, chunk.bytes(region)});
        plan_.bytes_sent += chunk.bytes(region);
      }
    });
  }

  void add_receives(const Chunk& chunk, int64_t number) {
    for (const Region& region : chunk.regions) {
      const std::optional<Dims> at = landing(chunk, region, rank_);
      if (!at) continue;
      Round& round = rounds_[number];
      round.receives.push_back(
          {chunk.reader, chunk.slot,
           View::dense({*at, region.box.shape}, chunk.view.dtype, round.inbox_bytes)});
      round.inbox_bytes += round_up(chunk.bytes(region), kStagingAlignment);
    }
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  int rank_;
  std::vector<BoxCursor> outboxes_;    ///< By rank.
  std::vector<BoxCursor> inboxes_;     ///< By seat.
  std::vector<Charge> inbox_charges_;  ///< By seat, for the chunk at hand.
  std::vector<int> charged_seats_;
  std::map<int64_t, Round> rounds_;
  Plan plan_;
};

}  // namespace

Plan make_plan(const PlanRequest& request, int rank) {
  Scheduler scheduler(request, rank);
  const ChunkVisitor add = [&](const Chunk& chunk) { scheduler.add(chunk); };
  if (request.exchange) {
    for_each_dealt_chunk(request, add);
  } else {
    for_each_own_chunk(request, rank, add);
  }
  return scheduler.finish();
}

int64_t job_bytes_to_read(const PlanRequest& request) {
  int64_t bytes = 0;
  for (const Demand& demand : request.demands) {
    for (const Share& share : demand.slicing->shares) {
      const int64_t holders =
          std::ssize(share.holders) * std::ssize(demand.stages) * request.mesh.dp;
      bytes += share.box.elements() * demand.pieces.front().stored_width() *
               (request.exchange ? 1 : holders);
    }
  }
  return bytes;
}

}  // namespace tpload
