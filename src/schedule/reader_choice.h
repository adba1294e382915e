#pragma once

#include <map>

#include "schedule/chunks.h"

namespace tpload {

/// Gives each chunk a reader: a holder if one can see the file, and among those the least loaded.
class ReaderChoice {
 public:
  explicit ReaderChoice(const PlanRequest& request);

  /// Counts from the team's first rank. Ranks agree only if they ask about the same chunks in the
  /// same order.
  int choose(const Chunk& chunk);

 private:
  /// Small neighbours in a file go to one reader, which then needs one request for them all.
  struct Turn {
    int reader = 0;
    int file = -1;
    int64_t begin = 0;
  };

  /// The ranks that can see some files; empty if all can.
  struct Readers {
    std::vector<int> ranks;
    std::map<int, std::vector<int>> by_seat;
  };

  bool continues_turn(const Chunk& chunk) const;
  int next_reader(const Chunk& chunk);
  int64_t whose_turn(const Chunk& chunk, int64_t load, int64_t ranks) const;
  template <class Eligible>
  int least_loaded_seat(const Chunk& chunk, const Eligible& eligible) const;
  const Readers& readers_of(const Piece& piece);

  const PlanRequest& request_;
  Mesh mesh_;  ///< Of one team.
  int64_t longest_turn_ = 0;
  Turn turn_;
  std::vector<int64_t> seat_load_;
  int64_t outsiders_load_ = 0;  ///< What is read for holders that cannot see the file.
  std::map<std::vector<int>, Readers> readers_;  ///< By those files of a piece that not all see.
  std::vector<int> files_sought_;                ///< Kept, so that a look-up allocates nothing.
};

}  // namespace tpload
