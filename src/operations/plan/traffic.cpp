#include "operations/plan/traffic.h"

#include <map>

#include "schedule/dealer.h"
#include "schedule/rounds.h"

namespace tpload {
namespace {

Range ranks_on(int64_t node, int64_t ranks_per_node, const Mesh& mesh) {
  return {node * ranks_per_node, std::min<int64_t>((node + 1) * ranks_per_node, mesh.size())};
}

int64_t replicas_among(Range ranks, int seat, const Mesh& mesh) {
  const auto below = [&](int64_t rank) { return (rank - seat + mesh.seats() - 1) / mesh.seats(); };
  return below(ranks.end) - below(ranks.begin);
}

/// A reader uploads all that it reads, in the stored dtype; ranks then exchange between GPUs.
int64_t staged_bytes(const Chunk& chunk) {
  int64_t bytes = 0;
  for (const Region& region : chunk.regions) bytes += chunk.bytes(region);
  return bytes;
}

class ExchangeFollower {
 public:
  ExchangeFollower(const PlanRequest& request, int ranks_per_node, Traffic& traffic)
      : request_(request),
        mesh_(request.mesh),
        ranks_per_node_(ranks_per_node),
        traffic_(traffic),
        uploaded_(mesh_.size()),
        intakes_(static_cast<std::size_t>(request.teams()) * mesh_.seats()) {}

  void follow() {
    Dealer dealer(request_, [&](const Chunk& chunk) { add(chunk); });
    for_each_portion(request_, [&](const Portion& portion) { dealer.deal(portion); });
    for (int rank = 0; rank < mesh_.size() && !traffic_.exchanged.empty(); ++rank)
      traffic_.exchanged[rank / ranks_per_node_].received += intake_of(rank).exchanged;
    if (request_.teams() > 1) follow_relay();
    add_traffic(traffic_.exchanged, traffic_.nodes);
    add_traffic(traffic_.relayed, traffic_.nodes);
    traffic_.most_uploaded = std::ranges::max(uploaded_);
  }

 private:
  /// The bytes that a seat gets of what its team reads.
  struct Intake {
    int64_t exchanged = 0;  ///< Of the chunks that are sent to anyone, as they are stored.
    int64_t held = 0;       ///< Of all chunks, after any cast.
  };

  Intake& intake_of(int team, int seat) { return intakes_[mesh_.rank(team, seat)]; }
  Intake& intake_of(int rank) { return intake_of(request_.team_of(rank), mesh_.seat_of(rank)); }

  void add(const Chunk& chunk) {
    traffic_.read_by_rank[chunk.reader] += chunk.bytes_read();
    uploaded_[chunk.reader] += staged_bytes(chunk);
    const Demand& demand = request_.demands[chunk.slot];
    const int team = request_.team_of(chunk.reader);
    for (const Region& region : chunk.regions) {
      const int64_t bytes = region.box.elements() * width(demand.dtype);
      demand.for_each_seat(mesh_, *region.share,
                           [&](int seat) { intake_of(team, seat).held += bytes; });
    }
    const auto is_sent = [&](const Region& region) {
      return route_of(request_, chunk, region).receivers > 0;
    };
    if (std::ranges::any_of(chunk.regions, is_sent)) return add_exchanged(chunk, team);
    traffic_.nodes[chunk.reader / ranks_per_node_].read += chunk.bytes_read();
  }

  /// A reader sends each of its team's other holders a copy. A node receives all that its ranks
  /// hold, less what they get from each other.
  void add_exchanged(const Chunk& chunk, int team) {
    const Range on_node = ranks_on(chunk.reader / ranks_per_node_, ranks_per_node_, mesh_);
    const int64_t team_size = request_.team().size();
    const Range neighbours{std::max(on_node.begin, team * team_size),
                           std::min(on_node.end, (team + 1) * team_size)};
    traffic_.exchanged.resize(traffic_.nodes.size());
    NodeTraffic& node = traffic_.exchanged[chunk.reader / ranks_per_node_];
    node.read += chunk.bytes_read();
    for (const Region& region : chunk.regions) {
      const int64_t bytes = chunk.bytes(region);
      request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
        const int64_t nearby = replicas_among(neighbours, seat, mesh_);
        intake_of(team, seat).exchanged += bytes;
        node.sent += bytes * (request_.team().dp - nearby);
        node.received -= bytes * nearby;
      });
    }
  }

  /// A rank sends the next replica all that it holds, except what that one's team has read.
  void follow_relay() {
    std::vector<int64_t> held_by_seat(mesh_.seats());
    for (int rank = 0; rank < mesh_.size(); ++rank)
      held_by_seat[mesh_.seat_of(rank)] += intake_of(rank).held;
    traffic_.relayed.resize(traffic_.nodes.size());
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      const int next = (rank + mesh_.seats()) % mesh_.size();
      if (next / ranks_per_node_ == rank / ranks_per_node_) continue;
      const int64_t bytes = held_by_seat[mesh_.seat_of(rank)] - intake_of(next).held;
      traffic_.relayed[rank / ranks_per_node_].sent += bytes;
      traffic_.relayed[next / ranks_per_node_].received += bytes;
    }
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  int ranks_per_node_;
  Traffic& traffic_;
  std::vector<int64_t> uploaded_;  ///< By rank.
  std::vector<Intake> intakes_;    ///< By team, and then by seat.
};

int64_t bytes_stored(const Piece& piece, int64_t bytes_of_view) {
  return bytes_of_view / width(piece.view.dtype) * piece.stored_width();
}

/// Ranks that read through one page cache fetch each byte once.
int64_t bytes_fetched_together(const PlanRequest& request, int first_rank, int ranks) {
  std::map<const Piece*, std::vector<Range>> spans;
  for (int rank = first_rank; rank < first_rank + ranks; ++rank) {
    for_each_own_chunk(request, request.mesh.seat_of(rank), [&](const Chunk& chunk) {
      spans[chunk.piece].push_back(chunk.view.byte_range());
    });
  }
  int64_t total = 0;
  for (auto& [piece, ranges] : spans) {
    std::ranges::sort(ranges, {}, &Range::begin);
    int64_t covered = 0;
    for (const auto& [begin, end] : ranges) {
      total += bytes_stored(*piece, std::max(end, covered) - std::max(begin, covered));
      covered = std::max(covered, end);
    }
  }
  return total;
}

/// Nodes that hold the same seats fetch the same.
void follow_shared_fetches(const PlanRequest& request, int ranks_per_node, Traffic& traffic) {
  const Mesh& mesh = request.mesh;
  std::map<std::pair<int, int>, int64_t> by_seats;
  for (int node = 0; node < std::ssize(traffic.nodes); ++node) {
    const Range ranks = ranks_on(node, ranks_per_node, mesh);
    const int count = static_cast<int>(std::min<int64_t>(ranks.size(), mesh.seats()));
    const int first = count == mesh.seats() ? 0 : mesh.seat_of(static_cast<int>(ranks.begin));
    const auto [known, fresh] = by_seats.try_emplace({first, count});
    if (fresh) known->second = bytes_fetched_together(request, first, count);
    traffic.nodes[node].read = known->second;
  }
}

/// Unless the file is in memory, a read of some columns fetches the rest of their rows too.
void follow_own_reads(const PlanRequest& request, int ranks_per_node, Io io, Traffic& traffic) {
  const Mesh& mesh = request.mesh;
  for (int seat = 0; seat < mesh.seats(); ++seat) {
    int64_t read = 0;
    int64_t spanned = 0;
    int64_t uploaded = 0;
    for_each_own_chunk(request, seat, [&](const Chunk& chunk) {
      read += chunk.bytes_read();
      spanned += bytes_stored(*chunk.piece, chunk.view.span());
      uploaded += staged_bytes(chunk);
    });
    for (int rank = seat; rank < mesh.size(); rank += mesh.seats()) {
      traffic.read_by_rank[rank] = read;
      traffic.nodes[rank / ranks_per_node].read += io == Io::cached ? read : spanned;
    }
    traffic.most_uploaded = std::max(traffic.most_uploaded, uploaded);
  }
  if (ranks_per_node > 1 && (io == Io::automatic || io == Io::buffered)) {
    follow_shared_fetches(request, ranks_per_node, traffic);
  }
}

}  // namespace

void add_traffic(const std::vector<NodeTraffic>& more, std::vector<NodeTraffic>& sum) {
  sum.resize(std::max(sum.size(), more.size()));
  for (std::size_t node = 0; node < more.size(); ++node) {
    sum[node].read += more[node].read;
    sum[node].sent += more[node].sent;
    sum[node].received += more[node].received;
  }
}

Traffic follow_traffic(const PlanRequest& request, int ranks_per_node, Io io) {
  const int ranks = request.mesh.size();
  Traffic traffic{.read_by_rank = std::vector<int64_t>(ranks),
                  .nodes = std::vector<NodeTraffic>(ceil_div(ranks, ranks_per_node))};
  if (request.exchange) {
    ExchangeFollower(request, ranks_per_node, traffic).follow();
  } else {
    follow_own_reads(request, ranks_per_node, io, traffic);
  }
  if (!request.stage_everything) traffic.most_uploaded = 0;
  return traffic;
}

}  // namespace tpload
