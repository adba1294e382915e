#pragma once

#include "schedule/chunks.h"

namespace tpload {

/// Bounds the table of a GPU's kernel.
inline constexpr int64_t kMostPartsInRound = 4096;

/// Bounds the requests that a transport has open.
inline constexpr int64_t kMostMessagesInRound = 1024;

/// Small regions that go to the same seats share a message: to one seat, or to a whole stage.
struct Pack {
  int first = 0;
  int count = 1;

  auto operator<=>(const Pack&) const = default;
};

/// How one region of a chunk travels.
struct Route {
  int64_t receivers = 0;  ///< The team's holders other than the reader.
  std::optional<Pack> pack;
};

Route route_of(const PlanRequest& request, const Chunk& chunk, const Region& region);

/// Follows the staging of a team's ranks, to give each chunk a round. The replicas of a seat
/// receive alike, so one cursor stands for all their inboxes.
class RoundKeeper {
 public:
  explicit RoundKeeper(const PlanRequest& request);

  /// The first round in which the reader and all its receivers have room; none if it has no
  /// receivers. Call it once for each of the team's chunks, in order.
  std::optional<int64_t> reserve(const Chunk& chunk);

  bool any_exchange() const { return any_exchange_; }

 private:
  struct Charge {
    int64_t bytes = 0;
    int64_t messages = 0;
    int64_t parts = 0;

    void add(const Charge& other);
  };

  /// How far an outbox or an inbox is filled, in the latest round that uses it.
  struct Cursor {
    int64_t round = 0;
    Charge used;

    int64_t first_round_with_room(const Charge& charge, int64_t capacity) const;
    void add(int64_t to_round, const Charge& charge);
  };

  void charge_inboxes(const Chunk& chunk, const Region& region, const Charge& charge);

  const PlanRequest& request_;
  std::vector<Cursor> outboxes_;       ///< By rank in the team.
  std::vector<Cursor> inboxes_;        ///< By seat.
  std::vector<Charge> inbox_charges_;  ///< By seat, for the chunk at hand.
  std::vector<int> charged_seats_;
  bool any_exchange_ = false;
};

}  // namespace tpload
