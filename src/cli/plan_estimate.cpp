#include "cli/plan_estimate.h"

#include "cli/table.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "planning/rate.h"

namespace tpload {
namespace {

struct RateOption {
  const char* name;
  const char* help;
  const char* label;
};

/// By resource.
constexpr std::array<RateOption, kResources> kRateOptions{{
    {"node-read-rate", "How fast one node reads the files, as in 10GB/s", "one node's reads"},
    {"total-read-rate", "How fast a shared store serves all nodes together", "all nodes' reads"},
    {"link-rate", "A node's network in each direction, as in 400Gbit/s", "one node's link"},
    {"upload-rate", "How fast one rank copies from the host to its GPU", "one GPU's uploads"},
}};

const RateOption& option_of(Resource resource) {
  return kRateOptions[static_cast<std::size_t>(resource)];
}

std::optional<int> stated_count(const Command& command, const std::string& option) {
  const std::string text = command.text(option);
  if (text.empty()) return std::nullopt;
  const int64_t count = parse_integer(text).value_or(0);
  if (count >= 1 && count <= INT32_MAX) return static_cast<int>(count);
  throw refusal("--", option, ": ", in_quotes(text), " is not a whole number of at least 1");
}

std::string format_seconds(double seconds) {
  return fixed_point(seconds, seconds < 1 ? 3 : seconds < 10 ? 2 : 1) + " s";
}

}  // namespace

std::vector<Subcommand::Option> cluster_options() {
  std::vector<Subcommand::Option> options{
      {"ranks-per-node", "N", "Ranks on each node (default: all on one)"},
      {"nodes-with-files", "N", "Only the first N nodes see the checkpoint (default: all)"}};
  options.reserve(options.size() + kResources);
  for (const RateOption& rate : kRateOptions) options.push_back({rate.name, "RATE", rate.help});
  for (Subcommand::Option& option : options) option.group = "Estimate";
  return options;
}

std::optional<Cluster> stated_cluster(const Command& command) {
  const auto is_given = [&](const Subcommand::Option& option) {
    return command.own.contains(option.name);
  };
  if (std::ranges::none_of(cluster_options(), is_given)) return std::nullopt;
  Cluster cluster{
      {stated_count(command, "ranks-per-node"), stated_count(command, "nodes-with-files")}};
  for (std::size_t i = 0; i < kResources; ++i) {
    const std::string text = command.text(kRateOptions[i].name);
    if (text.empty()) continue;
    cluster.rates[i] = within(cat("--", kRateOptions[i].name), [&] { return parse_rate(text); });
  }
  if (command.own.contains(option_of(Resource::link).name) && !cluster.nodes.ranks_per_node) {
    throw refusal("--link-rate needs --ranks-per-node, which says what crosses a link");
  }
  return cluster;
}

std::string format_estimate(const Estimate& estimate) {
  Table table{{"limit", "bytes", "rate", "time"}};
  for (const Limit& limit : estimate.limits) {
    const RateOption& option = option_of(limit.resource);
    table.push_back({option.label, format_byte_size(limit.bytes),
                     limit.rate ? format_rate(*limit.rate) : cat("no --", option.name),
                     limit.rate ? format_seconds(limit.seconds().value()) : "-"});
  }
  const std::string nodes = counted(std::ssize(estimate.nodes), "node");
  if (!estimate.seconds) {
    return cat(format_table(table), "\nNo estimate for ", nodes,
               ": give the rate of a limit that has bytes.\n");
  }
  return cat(format_table(table), "\nEstimate for ", nodes, ": ", format_seconds(*estimate.seconds),
             " plus set-up. The bottleneck is ", option_of(estimate.bottleneck.value()).label,
             ".\n");
}

}  // namespace tpload
