#include "plan/chunks.h"

namespace tpload {
namespace {

/// Slots in the order of their bytes, so that the job moves through each file once.
std::vector<int> in_storage_order(const std::vector<Demand>& demands) {
  std::vector<std::tuple<int, int64_t, int>> keyed;
  keyed.reserve(demands.size());
  for (int slot = 0; slot < std::ssize(demands); ++slot) {
    const std::span<const Piece> pieces = demands[slot].pieces;
    if (!pieces.empty()) keyed.emplace_back(pieces[0].file, pieces[0].view.offset, slot);
  }
  std::sort(keyed.begin(), keyed.end());
  std::vector<int> slots;
  slots.reserve(keyed.size());
  for (const auto& key : keyed) slots.push_back(std::get<2>(key));
  return slots;
}

void find_regions(const Slicing& slicing, const Box& box, std::vector<Region>& regions) {
  regions.clear();
  for (const Share& share : slicing.near(box)) {
    if (const auto common = intersect(share.box, box)) regions.push_back({&share, *common});
  }
}

class Dealer {
 public:
  Dealer(const PlanRequest& request, const ChunkVisitor& visit)
      : request_(request),
        mesh_(request.mesh),
        visit_(visit),
        seat_load_(mesh_.seats()),
        rank_load_(mesh_.size()) {}

  void deal(int slot, const Piece& piece) {
    find_regions(*request_.demands[slot].slicing, piece.view.box, cells_);
    const int64_t shortest_run = request_.files[piece.file].shortest_run;
    const auto worth_reading_alone = [&](const Region& cell) {
      const View view = piece.view.narrowed(cell.box);
      return view.run() >= std::min(shortest_run, view.bytes());
    };
    if (!std::ranges::all_of(cells_, worth_reading_alone)) {
      return cut(slot, piece, piece.view, request_.budget.chunk);
    }
    for (const Region& cell : cells_) {
      cut(slot, piece, piece.view.narrowed(cell.box), request_.budget.chunk);
    }
  }

 private:
  void cut(int slot, const Piece& piece, const View& view, int64_t limit) {
    for_each_window(view, limit, [&](const View& window) {
      find_regions(*request_.demands[slot].slicing, window.box, regions_);
      if (regions_.empty()) return;
      Chunk chunk{slot, piece.file, window, 0, regions_, &piece};
      int64_t staged = 0;
      for (const Region& region : regions_)
        staged += round_up(chunk.bytes(region), kStagingAlignment);
      if (staged > 2 * request_.budget.chunk) return cut(slot, piece, window, window.bytes() / 2);
      chunk.reader = request_.files[piece.file].readers.empty() ? least_loaded_holder(chunk)
                                                                : least_loaded_with_file(chunk);
      seat_load_[mesh_.seat_of(chunk.reader)] += window.bytes();
      rank_load_[chunk.reader] += window.bytes();
      visit_(chunk);
    });
  }

  template <class Visit>
  void for_each_seat(const Chunk& chunk, const Visit& visit) const {
    for (const Region& region : chunk.regions) {
      request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, visit);
    }
  }

  /// Replicas take turns by the chunk's worth of bytes, which keeps small neighbours together.
  int least_loaded_holder(const Chunk& chunk) const {
    int best = -1;
    for_each_seat(chunk, [&](int seat) {
      if (best < 0 || seat_load_[seat] < seat_load_[best]) best = seat;
    });
    const int64_t middle = seat_load_[best] + chunk.view.bytes() / 2;
    return mesh_.rank(static_cast<int>(middle / request_.budget.chunk % mesh_.dp), best);
  }

  /// A holder if one can see the file, else any rank that can.
  int least_loaded_with_file(const Chunk& chunk) const {
    const std::vector<int>& readers = request_.files[chunk.file].readers;
    int best = -1;
    const auto consider = [&](int rank) {
      if (best < 0 || rank_load_[rank] < rank_load_[best]) best = rank;
    };
    for_each_seat(chunk, [&](int seat) {
      for (int rank = seat; rank < mesh_.size(); rank += mesh_.seats()) {
        if (std::ranges::binary_search(readers, rank)) consider(rank);
      }
    });
    if (best < 0) std::ranges::for_each(readers, consider);
    return best;
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  const ChunkVisitor& visit_;
  std::vector<int64_t> seat_load_;
  std::vector<int64_t> rank_load_;
  std::vector<Region> cells_;
  std::vector<Region> regions_;
};

}  // namespace

int64_t Chunk::bytes_read() const {
  int64_t elements = 0;
  for (const Region& region : regions) elements += region.box.elements();
  return elements * piece->stored_width();
}

void for_each_dealt_chunk(const PlanRequest& request, const ChunkVisitor& visit) {
  Dealer dealer(request, visit);
  for (const int slot : in_storage_order(request.demands)) {
    for (const Piece& piece : request.demands[slot].pieces) dealer.deal(slot, piece);
  }
}

void for_each_own_chunk(const PlanRequest& request, int rank, const ChunkVisitor& visit) {
  std::vector<Region> cells;
  for (const int slot : in_storage_order(request.demands)) {
    const Demand& demand = request.demands[slot];
    if (!std::ranges::binary_search(demand.stages, request.mesh.stage_of(rank))) continue;
    for (const Piece& piece : demand.pieces) {
      find_regions(*demand.slicing, piece.view.box, cells);
      for (const Region& cell : cells) {
        if (cell.share->holder(request.mesh.tp_index_of(rank)) == nullptr) continue;
        for_each_window(piece.view.narrowed(cell.box), request.budget.chunk,
                        [&](const View& window) {
                          const Region region{cell.share, window.box};
                          visit({slot, piece.file, window, rank, {&region, 1}, &piece});
                        });
      }
    }
  }
}

}  // namespace tpload
