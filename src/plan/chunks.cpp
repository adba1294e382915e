#include "plan/chunks.h"

#include <map>
#include <utility>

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

/// Gives each chunk a reader: a holder if one can see the file, and among those the least loaded.
class ReaderChoice {
 public:
  explicit ReaderChoice(const PlanRequest& request)
      : request_(request), mesh_(request.mesh), seat_load_(mesh_.seats()) {
    constexpr int64_t kLeastTurnsEach = 16;
    int64_t bytes = 0;
    for (const Demand& demand : request.demands) {
      for (const Piece& piece : demand.pieces) bytes += piece.view.bytes();
    }
    longest_turn_ =
        std::clamp<int64_t>(bytes / (kLeastTurnsEach * mesh_.size()), 1, request.budget.chunk);
  }

  int choose(const Chunk& chunk) {
    if (!continues_turn(chunk)) {
      // A rank that had to read its own part has no claim on what follows.
      const bool had_rivals =
          chunk.regions.size() > 1 || chunk.regions[0].share->holders.size() > 1;
      turn_ = {next_reader(chunk), had_rivals ? chunk.file : -1, chunk.view.offset};
    }
    seat_load_[mesh_.seat_of(turn_.reader)] += chunk.view.bytes();
    return turn_.reader;
  }

 private:
  /// Small neighbours in a file go to one reader, which then needs one request for them all.
  struct Turn {
    int reader = 0;
    int file = -1;
    int64_t begin = 0;
  };

  bool continues_turn(const Chunk& chunk) const {
    const auto is_held = [&](const Region& region) {
      return request_.demands[chunk.slot].holder(mesh_, *region.share, turn_.reader) != nullptr;
    };
    return chunk.file == turn_.file && chunk.view.offset >= turn_.begin &&
           chunk.view.byte_range().end - turn_.begin <= longest_turn_ &&
           std::ranges::any_of(chunk.regions, is_held);
  }

  int next_reader(const Chunk& chunk) {
    const std::vector<int>& readers = request_.files[chunk.file].readers;
    if (readers.empty()) {
      const int seat = least_loaded_seat(chunk, [](int /*seat*/) { return true; });
      return mesh_.rank(static_cast<int>(whose_turn(chunk, seat_load_[seat], mesh_.dp)), seat);
    }
    const ReadersBySeat& by_seat = readers_by_seat(chunk.file);
    const int seat = least_loaded_seat(chunk, [&](int each) { return by_seat.contains(each); });
    if (seat < 0) {
      const int64_t load = std::exchange(outsiders_load_, outsiders_load_ + chunk.view.bytes());
      return readers[whose_turn(chunk, load, std::ssize(readers))];
    }
    const std::vector<int>& replicas = by_seat.at(seat);
    return replicas[whose_turn(chunk, seat_load_[seat], std::ssize(replicas))];
  }

  /// Ranks that are equally fit take turns, by the bytes that they have read together.
  int64_t whose_turn(const Chunk& chunk, int64_t load, int64_t ranks) const {
    const int64_t middle = load + std::max(chunk.view.bytes(), longest_turn_) / 2;
    return middle / request_.budget.chunk % ranks;
  }

  /// -1 if no holder's seat is eligible.
  template <class Eligible>
  int least_loaded_seat(const Chunk& chunk, const Eligible& eligible) const {
    int best = -1;
    for (const Region& region : chunk.regions) {
      request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
        if ((best < 0 || seat_load_[seat] < seat_load_[best]) && eligible(seat)) best = seat;
      });
    }
    return best;
  }

  using ReadersBySeat = std::map<int, std::vector<int>>;

  const ReadersBySeat& readers_by_seat(int file) {
    ReadersBySeat& by_seat = readers_by_seat_[file];
    if (by_seat.empty()) {
      for (const int rank : request_.files[file].readers)
        by_seat[mesh_.seat_of(rank)].push_back(rank);
    }
    return by_seat;
  }

  const PlanRequest& request_;
  const Mesh& mesh_;
  int64_t longest_turn_ = 0;
  Turn turn_;
  std::vector<int64_t> seat_load_;
  int64_t outsiders_load_ = 0;  ///< What is read for holders that cannot see the file.
  std::map<int, ReadersBySeat> readers_by_seat_;  ///< By file.
};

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
      Chunk chunk{slot, piece.file, window, 0, regions_, &piece};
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
                          visit({slot, piece.file, window, rank, {&region, 1}, &piece});
                        });
      }
    }
  }
}

}  // namespace tpload
