#pragma once

#include "schedule/plan.h"
#include "schedule/portions.h"

namespace tpload {

/// Above the number of any round in which a team reads.
inline constexpr int64_t kFirstRelayRound = int64_t{1} << 40;

/// Passes what each team has read round the ring of a seat's replicas, in parcels that fill a box.
/// A rank only ever sends to the next replica and hears from the one before, so neither its plan
/// nor its number of peers grows with the world.
class Relay {
 public:
  Relay(const PlanRequest& request, int rank);

  /// Takes every portion, in order. If it is this team's, the rank's own reads of it lie in the
  /// first `local_rounds`.
  void add(const Portion& portion, std::size_t local_rounds);

  /// Appends its rounds to those in which the team reads.
  void finish(Plan& plan);

 private:
  struct Parcel {
    std::vector<Receipt> parts;
    int64_t bytes = 0;
    std::size_t large_parts = 0;
    std::size_t local_rounds = 0;
  };

  void add_part(int slot, const View& part, std::size_t local_rounds, std::vector<Parcel>& parcels);
  Parcel* parcel_from(int hops_back, std::size_t lap);
  void add_round(int64_t number, int hop, std::size_t lap, Plan& plan);

  /// What the next round of a lap sends, and how many of the plan's rounds must end before it does.
  struct InHand {
    std::span<const Receipt> parts;
    int64_t bytes = 0;
    std::size_t rounds = 0;
    std::size_t local_rounds = 0;
  };

  const PlanRequest& request_;
  const Mesh& mesh_;
  int rank_;
  std::vector<std::vector<Parcel>> parcels_;  ///< By the team that reads them, and then by lap.
  std::vector<InHand> in_hand_;               ///< By lap.
};

}  // namespace tpload
