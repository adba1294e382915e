#include "placement/device_map.h"

#include "core/errors.h"
#include "core/json.h"

namespace tpload {
namespace {

using Strategy = MapRequest::Strategy;

constexpr int64_t kMostStages = 1 << 16;
constexpr const char* kEveryStage = "*";

Home home_named(std::string_view name) {
  if (name == "cpu") return Home::cpu();
  if (name == "disk") return Home::disk();
  const auto stage = parse_integer(name.starts_with("cuda:") ? name.substr(5) : name);
  if (!stage || *stage < 0 || *stage >= kMostStages) {
    throw refusal(in_quotes(name), " is no device; give a stage's number, or cpu",
                  " (in a map, also disk)");
  }
  return Home::of_stage(static_cast<int>(*stage));
}

Budgets parse_budgets(const std::map<std::string, int64_t>& max_memory) {
  Budgets budgets;
  for (const auto& [name, bytes] : max_memory) {
    if (name == kEveryStage) {
      if (bytes < 0) throw refusal("a budget must not be negative");
      continue;
    }
    const Home home = home_named(name);
    if (home == Home::disk()) throw refusal("the disk takes no budget; give --offload-dir instead");
    if (bytes < 0) throw refusal("the budget of ", home.label(), " must not be negative");
    if (!budgets.emplace(home, bytes).second) throw refusal(home.label(), " is given twice");
  }
  return budgets;
}

std::map<std::string, Home> parse_given_map(std::string_view text) {
  const Json json = parse_ordered_json(text);
  std::map<std::string, Home> given;
  for (const auto& [module, field] : JsonField(json).members()) {
    const std::string device = field.raw().is_string() ? field.text() : dump_json(field.raw(), -1);
    given[module] = within(in_quotes(module), [&] { return home_named(device); });
  }
  return given;
}

std::map<std::string, Home> read_given_map(Storage& storage, const std::string& source) {
  const bool is_text = source.starts_with('{');
  if (!is_text && storage.look(source).kind != Entry::Kind::file) {
    throw refusal("--device-map: ", in_quotes(source),
                  " is no file, and none of auto, balanced, balanced_low_0, sequential");
  }
  try {
    return parse_given_map(is_text ? source : storage.read_text(source));
  } catch (const Error& error) {
    throw refusal("--device-map", is_text ? "" : ' ' + printable(source), ": ", error.what());
  }
}

Strategy strategy_named(const std::string& name) {
  if (name.empty()) return Strategy::even;
  if (name == "sequential") return Strategy::sequential;
  if (name == "auto" || name == "balanced") return Strategy::balanced;
  return name == "balanced_low_0" ? Strategy::balanced_low_0 : Strategy::given;
}

}  // namespace

MapDevice Home::device() const { return is_stage() ? MapDevice(stage) : MapDevice(label()); }

std::string Home::label() const {
  if (is_stage()) return cat("stage ", stage);
  return tier == Tier::cpu ? "cpu" : "disk";
}

int MapRequest::stages_named() const {
  int highest = 0;
  for (const auto& [module, home] : given) highest = std::max(highest, home.stage);
  for (const auto& [home, bytes] : budgets.value_or(Budgets())) {
    highest = std::max(highest, home.stage);
  }
  return highest + 1;
}

MapRequest read_map_request(Storage& storage, const std::string& device_map,
                            const std::map<std::string, int64_t>& max_memory, int64_t reserve) {
  MapRequest request{.strategy = strategy_named(device_map),
                     .budgets_are_given = !max_memory.empty(),
                     .reserve = reserve};
  if (request.strategy == Strategy::given) request.given = read_given_map(storage, device_map);
  if (request.budgets_are_given) {
    request.budgets =
        without_reserve(within("--max-memory", [&] { return parse_budgets(max_memory); }), reserve);
  }
  if (max_memory.contains(kEveryStage))
    request.budget_of_every_stage = std::max<int64_t>(max_memory.at(kEveryStage) - reserve, 0);
  return request;
}

Budgets without_reserve(Budgets budgets, int64_t reserve) {
  for (auto& [home, bytes] : budgets) {
    if (home.is_stage()) bytes = std::max<int64_t>(bytes - reserve, 0);
  }
  return budgets;
}

}  // namespace tpload
