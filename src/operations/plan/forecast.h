#pragma once

#include <tpload/plan.h>

#include "operations/plan/traffic.h"
#include "placement/placement.h"

namespace tpload {

/// How the ranks of a job to come will lie on its nodes, which they fill in order.
struct Nodes {
  std::optional<int> ranks_per_node;  ///< Empty if one node has them all.
  std::optional<int> with_files;      ///< Only so many nodes, the first, see the checkpoint.

  int ranks_on_each(const Mesh& mesh) const { return ranks_per_node.value_or(mesh.size()); }
};

/// A plan, with what it was made from.
struct Forecast {
  Checkpoint checkpoint;
  Placement placement;
  std::vector<Traffic> passes;  ///< In the order in which a load runs them.
  LoadPlan plan;
};

/// Takes the steps of a load up to its first read, for all ranks at once.
Forecast make_forecast(const std::string& path, const Options& options, const Nodes& nodes = {});

}  // namespace tpload
