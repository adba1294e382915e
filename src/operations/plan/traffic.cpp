#include "operations/plan/traffic.h"

#include <map>

#include "schedule/chunks.h"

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

/// A reader sends every other holder its own copy. A node receives all that its ranks hold, less
/// what they get from each other.
void follow_exchange(const PlanRequest& request, int ranks_per_node, Traffic& traffic) {
  const Mesh& mesh = request.mesh;
  std::vector<int64_t> held_by_seat(mesh.seats());
  std::vector<int64_t> uploaded(mesh.size());
  for_each_dealt_chunk(request, [&](const Chunk& chunk) {
    const Range neighbours = ranks_on(chunk.reader / ranks_per_node, ranks_per_node, mesh);
    NodeTraffic& node = traffic.nodes[chunk.reader / ranks_per_node];
    node.read += chunk.bytes_read();
    traffic.read_by_rank[chunk.reader] += chunk.bytes_read();
    uploaded[chunk.reader] += staged_bytes(chunk);
    for (const Region& region : chunk.regions) {
      const int64_t bytes = chunk.bytes(region);
      request.demands[chunk.slot].for_each_seat(mesh, *region.share, [&](int seat) {
        const int64_t nearby = replicas_among(neighbours, seat, mesh);
        held_by_seat[seat] += bytes;
        node.sent += bytes * (mesh.dp - nearby);
        node.received -= bytes * nearby;
      });
    }
  });
  for (int rank = 0; rank < mesh.size(); ++rank) {
    traffic.nodes[rank / ranks_per_node].received += held_by_seat[mesh.seat_of(rank)];
  }
  traffic.most_uploaded = std::ranges::max(uploaded);
}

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

Traffic follow_traffic(const PlanRequest& request, int ranks_per_node, Io io) {
  const int ranks = request.mesh.size();
  Traffic traffic{.read_by_rank = std::vector<int64_t>(ranks),
                  .nodes = std::vector<NodeTraffic>(ceil_div(ranks, ranks_per_node))};
  if (request.exchange) {
    follow_exchange(request, ranks_per_node, traffic);
  } else {
    follow_own_reads(request, ranks_per_node, io, traffic);
  }
  if (!request.stage_everything) traffic.most_uploaded = 0;
  return traffic;
}

}  // namespace tpload
