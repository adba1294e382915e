#include <iostream>
#include <set>

#include "cli/console.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "core/lists.h"
#include "operations/plan/forecast.h"
#include "operations/plan/plan_json.h"

namespace tpload {
namespace {

constexpr int64_t kMemoryBarWidth = 24;

std::string memory_bar(int64_t bytes, int64_t full) {
  const int64_t filled =
      std::min(kMemoryBarWidth, ceil_div(bytes, std::max<int64_t>(full / kMemoryBarWidth, 1)));
  return '[' + std::string(filled, '#') + std::string(kMemoryBarWidth - filled, '.') + ']';
}

/// "model.layers.3-7" for a run of numbered modules.
std::string modules_on(const DeviceMap& map, const MapDevice& device) {
  std::vector<std::string> runs;
  std::string first;
  std::string next;
  for (const auto& [module, where] : map) {
    if (where != device) continue;
    const std::size_t start = module.rfind('.') + 1;
    const auto number = parse_integer(module.substr(start));
    if (number && module == next) {
      runs.back() = cat(first, '-', *number);
    } else {
      first = runs.emplace_back(module.empty() ? "the whole model" : printable(module));
    }
    next = number && *number < INT64_MAX ? cat(module.substr(0, start), *number + 1) : "";
  }
  if (runs.size() > 1 && runs.front() == "the whole model") runs.front() = "all the rest";
  return join(runs, ", ", 6);
}

/// Without a budget, a bar is drawn against the fullest device.
Table memory_table(const LoadPlan& plan) {
  int64_t fullest = 0;
  for (const DevicePlan& device : plan.devices) fullest = std::max(fullest, device.bytes);
  Table table{{"device", "memory of a rank", "holds", "budget", "modules"}};
  for (const auto& [device, bytes, budget] : plan.devices) {
    const int* stage = std::get_if<int>(&device);
    table.push_back({stage != nullptr ? cat("stage ", *stage) : std::get<std::string>(device),
                     memory_bar(bytes, budget.value_or(fullest)), format_byte_size(bytes),
                     budget ? format_byte_size(*budget) : "-",
                     modules_on(plan.device_map, device)});
  }
  return table;
}

std::string dtypes_held(const Forecast& forecast, const Options& options) {
  std::map<DType, int64_t> counts;
  for (const PlacedTensor& tensor : forecast.placement.tensors) ++counts[tensor.dtype];
  std::vector<std::string> parts;
  if (const auto dtype = forecast.placement.model_dtype) {
    parts.push_back(cat(
        *dtype, " (", options.dtype == "auto" ? forecast.checkpoint.dtype_source : "--dtype", ")"));
    counts.erase(*dtype);
  }
  for (const auto& [dtype, count] : counts) {
    parts.push_back(cat(counted(count, "tensor"), " in ", dtype));
  }
  return join(parts, "; ");
}

/// "q_proj", whether the pattern ends with that module or with its weight.
const std::string& module_in(const NamePattern& pattern) {
  const std::vector<std::string>& components = pattern.components();
  const bool names_tensor = components.back() == "weight" || components.back() == "bias";
  return components[components.size() - (names_tensor && components.size() > 1 ? 2 : 1)];
}

/// No file records the order inside a fused tensor, so the plan says which one it takes.
void add_fused_orders(const Checkpoint& checkpoint, Table& table) {
  std::set<std::string> shown;
  const auto show = [&](const std::string& name, const std::vector<std::string>& parts,
                        bool interleaved) {
    const std::string order = cat(printable(join(parts, " | ")), ", ",
                                  interleaved ? "interleaved by KV group" : "one after another");
    if (parts.size() > 1 && shown.insert(order).second) {
      table.push_back({"fused", cat(printable(name), ": ", order)});
    }
  };
  const auto& layouts = checkpoint.model->architecture.layouts;
  if (const auto layout = layouts.find(checkpoint.layout); layout != layouts.end()) {
    for (const LayoutSpec::Entry& entry : layout->second.entries) {
      show(join(entry.name.components(), "."), transformed(entry.sources, module_in),
           entry.interleaved);
    }
  }
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    const auto& split = tensor.rule < 0 ? nullptr : checkpoint.model->tensors[tensor.rule].split;
    if (!split || split->sections.size() < 2) continue;
    show(tensor.name, transformed(split->sections, &Split::name), false);
  }
}

Table plan_summary(const Forecast& forecast, const Options& options) {
  const auto& [checkpoint, placement, passes, plan] = forecast;
  const Mesh& mesh = placement.mesh;
  int64_t total_read = 0;
  int64_t most_read = 0;
  for (const RankPlan& rank : plan.ranks) {
    total_read += rank.bytes_read;
    most_read = std::max(most_read, rank.bytes_read);
  }
  Table table{
      {"model",
       cat(checkpoint.model ? printable(checkpoint.model->architecture.name) : "no architecture",
           ", ", counted(std::ssize(checkpoint.tensors), "tensor"),
           checkpoint.model ? ", " + printable(checkpoint.layout) + " layout" : "")},
      {"dtype", dtypes_held(forecast, options)},
      {"mesh", mesh.size() == 1 ? "one process"
                                : cat("tp ", mesh.tp, " x pp ", mesh.pp, " x dp ", mesh.dp, ", ",
                                      mesh.size(), " ranks")},
      {"reads",
       format_byte_size(total_read) +
           (mesh.size() > 1 ? ", at most " + format_byte_size(most_read) + " by a rank" : "")}};
  if (options.reserve > 0) {
    table.push_back({"reserve", format_byte_size(options.reserve) + " beside each stage's budget"});
  }
  if (checkpoint.model) add_fused_orders(checkpoint, table);
  return table;
}

struct Cluster {
  Nodes nodes;
  Rates rates;
};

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

std::vector<Subcommand::Option> cluster_options() {
  std::vector<Subcommand::Option> options{
      {"ranks-per-node", "N", "Ranks on each node (default: all on one)"},
      {"nodes-with-files", "N", "Only the first N nodes see the checkpoint (default: all)"}};
  options.reserve(options.size() + kResources);
  for (const RateOption& rate : kRateOptions) options.push_back({rate.name, "RATE", rate.help});
  for (Subcommand::Option& option : options) option.group = "Estimate";
  return options;
}

/// Empty if the command has none of those options.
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

void run_plan(const Command& command) {
  const std::optional<Cluster> cluster = stated_cluster(command);
  const Forecast forecast =
      make_forecast(command.checkpoint, command.options, cluster ? cluster->nodes : Nodes());
  std::optional<Estimate> estimate;
  if (cluster) estimate = estimate_load(forecast.passes, cluster->rates);
  for (const std::string& warning : forecast.plan.warnings) print_warning(warning);
  if (command.flag("json")) {
    std::cout << plan_json(forecast.plan, estimate);
    return;
  }
  std::cout << format_table(plan_summary(forecast, command.options)) << '\n'
            << format_table(memory_table(forecast.plan));
  if (estimate) std::cout << '\n' << format_estimate(*estimate);
}

}  // namespace

Subcommand plan_subcommand() {
  std::vector<Subcommand::Option> own_options = cluster_options();
  own_options.push_back({"json", "", "Print JSON"});
  return {
      .name = "plan",
      .purpose = "Show whether a model fits, where each part goes, and how long a load would take",
      .examples =
          "  tpload plan Llama-3.1-405B/ --tp 8 --pp 2\n"
          "  tpload plan config.json --device-map auto --max-memory 0=22GiB,cpu=60GiB --json\n"
          "  tpload plan config.json --tp 16 --ranks-per-node 8 --link-rate 400Gbit/s\n",
      .takes =
          [](const OptionSpec& spec) {
            return spec.group != OptionSpec::Group::run || spec.name == "exchange" ||
                   spec.name == "staging" || spec.name == "io";
          },
      .own_options = std::move(own_options),
      .run_alone = run_plan};
}

}  // namespace tpload
