#include "schedule/plan.h"

#include "schedule/dealer.h"
#include "schedule/relay.h"
#include "schedule/rounds.h"

namespace tpload {
namespace {

/// A round whose packs have no place in the boxes yet, since their sizes are still growing.
struct RoundDraft {
  struct Part {
    std::size_t read = 0;
    std::size_t delivery = 0;
  };

  Round round;
  std::map<Pack, std::vector<Part>> packs_out;

  /// By sender and pack: indices of `round.receipts`.
  std::map<std::pair<int, Pack>, std::vector<std::size_t>> packs_in;
};

/// Writes down one rank's part of its team's chunks.
class PlanWriter {
 public:
  PlanWriter(const PlanRequest& request, int rank)
      : request_(request), mesh_(request.mesh), rank_(rank), keeper_(request) {
    if (reads_directly()) plan_.direct_reads.reserve(request.demands.size());
  }

  void add(const Chunk& chunk) {
    const std::optional<int64_t> round = keeper_.reserve(chunk);
    if (chunk.reader != rank_) {
      if (round) add_receipts(chunk, *round);
    } else if (round) {
      add_staged_read(chunk, drafts_[*round]);
    } else if (reads_directly()) {
      add_read(chunk, plan_.direct_reads);
    } else {
      add_local_read(chunk);
    }
  }

  std::size_t local_rounds() const { return plan_.local_rounds.size(); }

  Plan finish() {
    plan_.rounds.reserve(drafts_.size());
    for (auto& [number, draft] : drafts_) {
      draft.round.number = number;
      lay_out_packs(draft);
      plan_.rounds.push_back(std::move(draft.round));
    }
    for (int slot = 0; slot < std::ssize(request_.demands); ++slot) {
      const Demand& demand = request_.demands[slot];
      const auto& padding = demand.slicing->padding[mesh_.tp_index_of(rank_)];
      if (padding && demand.in_stage_of(mesh_, rank_)) plan_.padding.push_back({slot, *padding});
    }
    plan_.job_exchanges = keeper_.any_exchange();
    return std::move(plan_);
  }

 private:
  /// Direct reads end all at once, so a relay could not start until the last of them.
  bool reads_directly() const {
    return !request_.stage_everything && !(request_.exchange && request_.relays);
  }

  /// Where a region lands in this rank's tensor, if it holds it.
  std::optional<Dims> place_of(const Chunk& chunk, const Region& region) const {
    const Share::Holder* holder = request_.demands[chunk.slot].holder(mesh_, *region.share, rank_);
    if (holder == nullptr) return std::nullopt;
    return translated(region.box.origin, region.share->box.origin, holder->at);
  }

  Read& add_read(const Chunk& chunk, std::vector<Read>& reads) {
    plan_.bytes_read += chunk.bytes_read();
    Read& read = reads.emplace_back(Read{chunk.slot, chunk.piece, chunk.view});
    read.deliveries.reserve(chunk.regions.size());
    for (const Region& region : chunk.regions)
      read.deliveries.push_back({region.box, place_of(chunk, region)});
    return read;
  }

  void add_local_read(const Chunk& chunk) {
    std::vector<Round>& rounds = plan_.local_rounds;
    local_parts_ += std::ssize(chunk.regions);
    if (rounds.empty() || rounds.back().landing_bytes + chunk.view.bytes() > request_.budget.box ||
        local_parts_ > kMostPartsInRound) {
      rounds.emplace_back();
      local_parts_ = std::ssize(chunk.regions);
    }
    add_read(chunk, rounds.back().reads).landing =
        take_room(rounds.back().landing_bytes, chunk.view.bytes());
  }

  void add_staged_read(const Chunk& chunk, RoundDraft& draft) {
    Round& round = draft.round;
    Read& read = add_read(chunk, round.reads);
    if (request_.stage_everything)
      read.landing = take_room(round.landing_bytes, chunk.view.bytes());
    for (std::size_t i = 0; i < chunk.regions.size(); ++i) {
      const Region& region = chunk.regions[i];
      const Route route = route_of(request_, chunk, region);
      plan_.bytes_sent += route.receivers * chunk.bytes(region);
      if (route.pack) {
        draft.packs_out[*route.pack].push_back({round.reads.size() - 1, i});
      } else if (route.receivers > 0) {
        const int64_t offset = take_room(round.outbox_bytes, chunk.bytes(region));
        read.deliveries[i].outbox_offset = offset;
        request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
          send_to_seat(seat, offset, chunk.bytes(region), round);
        });
      }
    }
  }

  void send_to_seat(int seat, int64_t offset, int64_t bytes, Round& round) const {
    const int team_size = request_.team().size();
    const int first = request_.team_of(rank_) * team_size;
    for (int peer = first + seat; peer < first + team_size; peer += mesh_.seats()) {
      if (peer != rank_) round.sends.push_back({peer, offset, bytes});
    }
  }

  void add_receipts(const Chunk& chunk, int64_t number) {
    for (const Region& region : chunk.regions) {
      const std::optional<Dims> at = place_of(chunk, region);
      if (!at) continue;
      RoundDraft& draft = drafts_[number];
      Round& round = draft.round;
      Receipt receipt{chunk.slot, View::dense({*at, region.box.shape}, chunk.view.dtype)};
      if (const std::optional<Pack> pack = route_of(request_, chunk, region).pack) {
        draft.packs_in[{chunk.reader, *pack}].push_back(round.receipts.size());
      } else {
        receipt.view.offset = take_room(round.inbox_bytes, chunk.bytes(region));
        receipt.sole_of = round.receives.size();
        round.receives.push_back({chunk.reader, receipt.view.offset, chunk.bytes(region)});
      }
      round.receipts.push_back(receipt);
    }
  }

  /// A pack follows the other messages to its peer, and ends with its last part's last byte.
  void lay_out_packs(RoundDraft& draft) const {
    Round& round = draft.round;
    for (const auto& [seats, parts] : draft.packs_out) {
      Range pack{round.outbox_bytes, round.outbox_bytes};
      for (const auto& [read, index] : parts) {
        Delivery& delivery = round.reads[read].deliveries[index];
        const int64_t bytes = delivery.box.elements() * width(round.reads[read].view.dtype);
        pack.end = delivery.outbox_offset.emplace(take_room(round.outbox_bytes, bytes)) + bytes;
      }
      for (int i = 0; i < seats.count; ++i)
        send_to_seat(seats.first + i, pack.begin, pack.size(), round);
    }
    for (const auto& [origin, parts] : draft.packs_in) {
      Range pack{round.inbox_bytes, round.inbox_bytes};
      for (const std::size_t index : parts) {
        View& view = round.receipts[index].view;
        view.offset = take_room(round.inbox_bytes, view.bytes());
        pack.end = view.offset + view.bytes();
      }
      round.receives.push_back({origin.first, pack.begin, pack.size()});
    }
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  int rank_;
  RoundKeeper keeper_;
  std::map<int64_t, RoundDraft> drafts_;
  int64_t local_parts_ = 0;  ///< In the last local round.
  Plan plan_;
};

}  // namespace

Plan make_plan(const PlanRequest& request, int rank) {
  PlanWriter writer(request, rank);
  const ChunkVisitor add = [&](const Chunk& chunk) { writer.add(chunk); };
  if (!request.exchange) {
    for_each_own_chunk(request, rank, add);
    return writer.finish();
  }
  Dealer dealer(request, add);
  Relay relay(request, rank);
  bool any_relayed = false;
  for_each_portion(request, [&](const Portion& portion) {
    if (portion.team == request.team_of(rank)) dealer.deal(portion);
    relay.add(portion, writer.local_rounds());
    any_relayed = request.teams() > 1;
  });
  Plan plan = writer.finish();
  relay.finish(plan);
  plan.job_exchanges |= any_relayed;
  return plan;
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
