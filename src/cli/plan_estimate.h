#pragma once

#include "cli/subcommand.h"
#include "planning/estimate.h"
#include "planning/forecast.h"

// The part of `tpload plan` that estimates the time of a load.

namespace tpload {

struct Cluster {
  Nodes nodes;
  Rates rates;
};

std::vector<Subcommand::Option> cluster_options();

/// Empty if the command has none of those options.
std::optional<Cluster> stated_cluster(const Command& command);

std::string format_estimate(const Estimate& estimate);

}  // namespace tpload
