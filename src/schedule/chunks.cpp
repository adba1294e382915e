#include "schedule/chunks.h"

namespace tpload {

int64_t Chunk::bytes_read() const {
  int64_t elements = 0;
  for (const Region& region : regions) elements += region.box.elements();
  return elements * piece->stored_width();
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
        const auto visit_window = [&](const View& window) {
          const Region region{cell.share, window.box};
          visit({slot, window, rank, {&region, 1}, &piece});
        };
        for_each_window(piece.view.narrowed(cell.box), request.budget.chunk,
                        std::cref(visit_window));
      }
    }
  }
}

}  // namespace tpload
