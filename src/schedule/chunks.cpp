#include "schedule/chunks.h"

#include "core/lists.h"
#include "schedule/reader_choice.h"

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
  return transformed(keyed, [](const auto& key) { return std::get<2>(key); });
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
      : request_(request), visit_(visit), readers_(request) {}

  void deal(int slot, const Piece& piece) {
    find_regions(*request_.demands[slot].slicing, piece.view.box, cells_);
    const FileTraits& file = request_.files[piece.file];
    const auto worth_reading_alone = [&](const Region& cell) {
      return file.is_worth_reading_alone(piece.view.narrowed(cell.box));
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
    const auto deal_window = [&](const View& window) {
      find_regions(*request_.demands[slot].slicing, window.box, regions_);
      if (regions_.empty()) return;
      Chunk chunk{slot, window, 0, regions_, &piece};
      int64_t staged = 0;
      for (const Region& region : regions_) staged += chunk.staged_bytes(region);
      if (staged > 2 * request_.budget.chunk) return cut(slot, piece, window, window.bytes() / 2);
      chunk.reader = readers_.choose(chunk);
      visit_(chunk);
    };
    for_each_window(view, limit, std::cref(deal_window));
  }

  const PlanRequest& request_;
  const ChunkVisitor& visit_;
  ReaderChoice readers_;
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
    if (!demand.in_stage_of(request.mesh, rank)) continue;
    for (const Piece& piece : demand.pieces) {
      find_regions(*demand.slicing, piece.view.box, cells);
      for (const Region& cell : cells) {
        if (cell.share->holder(request.mesh.tp_index_of(rank)) == nullptr) continue;
        for_each_window(piece.view.narrowed(cell.box), request.budget.chunk,
                        [&](const View& window) {
                          const Region region{cell.share, window.box};
                          visit({slot, window, rank, {&region, 1}, &piece});
                        });
      }
    }
  }
}

}  // namespace tpload
