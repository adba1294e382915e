#include "schedule/portions.h"

#include <utility>

#include "core/lists.h"

namespace tpload {
namespace {

class Apportioner {
 public:
  Apportioner(const PlanRequest& request, const std::function<void(const Portion&)>& visit)
      : request_(request),
        mesh_(request.mesh),
        visit_(visit),
        dealt_for_seat_(mesh_.seats()),
        dealt_for_stage_(mesh_.pp) {}

  void deal(int slot, const Piece& piece) {
    const Demand& demand = request_.demands[slot];
    int64_t& dealt_for_stage = dealt_for_stage_[demand.stages.front()];
    const int64_t turn_of_stage = request_.budget.chunk * mesh_.tp;
    if (!find_cells_to_read_alone(*demand.slicing, piece))
      return deal_in_turns({slot, &piece, piece.view}, dealt_for_stage, turn_of_stage);
    for (const auto& [share, box] : cells_) {
      const Portion cell{slot, &piece, piece.view.narrowed(box), share};
      if (share->holders.size() > 1) {
        deal_in_turns(cell, dealt_for_stage, turn_of_stage);
      } else {
        const int seat = mesh_.seat(demand.stages.front(), share->holders.front().tp_index);
        deal_in_turns(cell, dealt_for_seat_[seat], request_.budget.chunk);
      }
    }
  }

 private:
  /// False unless every one of them is worth it.
  bool find_cells_to_read_alone(const Slicing& slicing, const Piece& piece) {
    cells_.clear();
    for (const Share& share : slicing.near(piece.view.box)) {
      const std::optional<Box> cell = intersect(share.box, piece.view.box);
      if (!cell) continue;
      if (!request_.files[piece.file].is_worth_reading_alone(piece.view.narrowed(*cell)))
        return false;
      cells_.push_back({&share, *cell});
    }
    return true;
  }

  /// The teams take turns of so many bytes, counted apart for each set of holders.
  void deal_in_turns(const Portion& whole, int64_t& dealt, int64_t turn) const {
    if (request_.teams() == 1) return visit_(whole);
    const auto deal_window = [&](const View& window) {
      const int64_t middle = std::exchange(dealt, dealt + window.bytes()) + window.bytes() / 2;
      visit_({whole.slot, whole.piece, window, whole.share,
              static_cast<int>(middle / turn % request_.teams())});
    };
    for_each_window(whole.view, turn, std::cref(deal_window));
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  const std::function<void(const Portion&)>& visit_;
  std::vector<int64_t> dealt_for_seat_;   ///< Bytes that it alone holds.
  std::vector<int64_t> dealt_for_stage_;  ///< Bytes that go to several of its seats.
  std::vector<Region> cells_;
};

}  // namespace

void find_regions(const Slicing& slicing, const Box& box, std::vector<Region>& regions) {
  regions.clear();
  for (const Share& share : slicing.near(box)) {
    if (const auto common = intersect(share.box, box)) regions.push_back({&share, *common});
  }
}

std::vector<int> in_storage_order(const std::vector<Demand>& demands) {
  std::vector<std::tuple<int, int64_t, int>> keyed;
  keyed.reserve(demands.size());
  for (int slot = 0; slot < std::ssize(demands); ++slot) {
    const std::span<const Piece> pieces = demands[slot].pieces;
    if (!pieces.empty()) keyed.emplace_back(pieces[0].file, pieces[0].view.offset, slot);
  }
  if (!std::ranges::is_sorted(keyed)) std::sort(keyed.begin(), keyed.end());
  return transformed(keyed, [](const auto& key) { return std::get<2>(key); });
}

void for_each_portion(const PlanRequest& request,
                      const std::function<void(const Portion&)>& visit) {
  Apportioner apportioner(request, visit);
  for (const int slot : in_storage_order(request.demands)) {
    for (const Piece& piece : request.demands[slot].pieces) apportioner.deal(slot, piece);
  }
}

}  // namespace tpload
