#pragma once

#include <tpload/options.h>

#include "schedule/request.h"

namespace tpload {

/// The bytes that pass through one node. What its ranks send each other is not among them.
struct NodeTraffic {
  int64_t read = 0;  ///< From storage.
  int64_t sent = 0;
  int64_t received = 0;
};

/// Node by node. `sum` grows to the length of `more`.
void add_traffic(const std::vector<NodeTraffic>& more, std::vector<NodeTraffic>& sum);

/// What all the ranks of a job move to carry out one request.
struct Traffic {
  std::vector<int64_t> read_by_rank;  ///< As a load reports it.
  int64_t most_uploaded = 0;          ///< By one rank to its GPU.
  std::vector<NodeTraffic> nodes;

  /// Two parts of `nodes`, each empty if there is none: the chunks that a team's ranks send each
  /// other, from their reading on; and what replicas relay after that.
  std::vector<NodeTraffic> exchanged;
  std::vector<NodeTraffic> relayed;
};

/// Follows the chunks that a load would deal. Ranks fill the nodes in order. Its cost grows with
/// the model and with the number of ranks, but not with their product.
Traffic follow_traffic(const PlanRequest& request, int ranks_per_node, Io io);

}  // namespace tpload
