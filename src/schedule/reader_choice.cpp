#include "schedule/reader_choice.h"

#include <utility>

namespace tpload {

ReaderChoice::ReaderChoice(const PlanRequest& request)
    : request_(request), mesh_(request.team()), seat_load_(mesh_.seats()) {
  constexpr int64_t kLeastTurnsEach = 16;
  int64_t bytes = 0;
  for (const Demand& demand : request.demands) {
    for (const Piece& piece : demand.pieces) bytes += piece.view.bytes();
  }
  longest_turn_ =
      std::clamp<int64_t>(bytes / (kLeastTurnsEach * request.mesh.size()), 1, request.budget.chunk);
}

int ReaderChoice::choose(const Chunk& chunk) {
  if (!continues_turn(chunk)) {
    // A rank that had to read its own part has no claim on what follows.
    const bool had_rivals = chunk.regions.size() > 1 || chunk.regions[0].share->holders.size() > 1;
    turn_ = {next_reader(chunk), had_rivals ? chunk.piece->file : -1, chunk.view.offset};
  }
  seat_load_[mesh_.seat_of(turn_.reader)] += chunk.view.bytes();
  return turn_.reader;
}

bool ReaderChoice::continues_turn(const Chunk& chunk) const {
  const auto is_held = [&](const Region& region) {
    return request_.demands[chunk.slot].holder(mesh_, *region.share, turn_.reader) != nullptr;
  };
  return chunk.piece->file == turn_.file && chunk.piece->terms.empty() &&
         chunk.view.offset >= turn_.begin &&
         chunk.view.byte_range().end - turn_.begin <= longest_turn_ &&
         std::ranges::any_of(chunk.regions, is_held);
}

int ReaderChoice::next_reader(const Chunk& chunk) {
  const Readers& seeing = readers_of(*chunk.piece);
  const std::vector<int>& readers = seeing.ranks;
  if (readers.empty()) {
    const int seat = least_loaded_seat(chunk, [](int /*seat*/) { return true; });
    return mesh_.rank(static_cast<int>(whose_turn(chunk, seat_load_[seat], mesh_.dp)), seat);
  }
  const auto& by_seat = seeing.by_seat;
  const int seat = least_loaded_seat(chunk, [&](int each) { return by_seat.contains(each); });
  if (seat < 0) {
    const int64_t load = std::exchange(outsiders_load_, outsiders_load_ + chunk.view.bytes());
    return readers[whose_turn(chunk, load, std::ssize(readers))];
  }
  const std::vector<int>& replicas = by_seat.at(seat);
  return replicas[whose_turn(chunk, seat_load_[seat], std::ssize(replicas))];
}

/// Ranks that are equally fit take turns, by the bytes that they have read together.
int64_t ReaderChoice::whose_turn(const Chunk& chunk, int64_t load, int64_t ranks) const {
  if (ranks == 1) return 0;
  const int64_t middle = load + std::max(chunk.view.bytes(), longest_turn_) / 2;
  return middle / request_.budget.chunk % ranks;
}

/// -1 if no holder's seat is eligible.
template <class Eligible>
int ReaderChoice::least_loaded_seat(const Chunk& chunk, const Eligible& eligible) const {
  int best = -1;
  for (const Region& region : chunk.regions) {
    request_.demands[chunk.slot].for_each_seat(mesh_, *region.share, [&](int seat) {
      if ((best < 0 || seat_load_[seat] < seat_load_[best]) && eligible(seat)) best = seat;
    });
  }
  return best;
}

/// A sum needs a rank that sees the files of all its terms. If none does, the load says so later.
const ReaderChoice::Readers& ReaderChoice::readers_of(const Piece& piece) {
  files_sought_.clear();
  piece.for_each_file([&](int file) {
    if (!request_.files[file].readers.empty()) files_sought_.push_back(file);
  });
  const auto [known, is_new] = readers_.try_emplace(files_sought_);
  Readers& readers = known->second;
  if (!is_new) return readers;
  for (const int file : known->first) {
    const std::vector<int>& seeing = request_.files[file].readers;
    std::vector<int> both;
    std::ranges::set_intersection(readers.ranks, seeing, std::back_inserter(both));
    if (readers.ranks.empty()) both = seeing;
    if (!both.empty()) readers.ranks = std::move(both);
  }
  for (const int rank : readers.ranks) readers.by_seat[mesh_.seat_of(rank)].push_back(rank);
  return readers;
}

}  // namespace tpload
