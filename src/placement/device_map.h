#pragma once

#include <tpload/plan.h>

#include <compare>
#include <map>

#include "core/arithmetic.h"
#include "store/storage.h"

namespace tpload {

/// Where a module lives. They sort in the order in which they are filled.
struct Home {
  enum class Tier : std::uint8_t { stage, cpu, disk };

  Tier tier = Tier::stage;
  int stage = 0;  ///< 0 for the other tiers.

  static Home of_stage(int stage) { return {Tier::stage, stage}; }
  static Home cpu() { return {Tier::cpu}; }
  static Home disk() { return {Tier::disk}; }

  bool is_stage() const { return tier == Tier::stage; }
  MapDevice device() const;

  /// "stage 2", "cpu" or "disk".
  std::string label() const;

  std::strong_ordering operator<=>(const Home&) const = default;
};

/// Bytes for each rank. A home that is left out gets nothing, except the disk, which has no limit.
using Budgets = std::map<Home, int64_t>;

inline int64_t budget_of(const Budgets& budgets, Home home) {
  return budgets.contains(home) ? budgets.at(home) : 0;
}

/// What the options ask for, before the model is known.
struct MapRequest {
  enum class Strategy : std::uint8_t { even, sequential, balanced, balanced_low_0, given };

  Strategy strategy = Strategy::even;
  std::map<std::string, Home> given;
  std::optional<Budgets> budgets;  ///< The reserve is already taken off. Empty for no limits.

  /// For each stage that `budgets` does not name. Once the mesh is known, it does.
  std::optional<int64_t> budget_of_every_stage;

  bool budgets_are_given = false;  ///< Rather than measured.
  int64_t reserve = 0;

  std::vector<std::string> no_split;
  std::string offload_dir;

  /// Whether one process holds all the stages, on a mesh of one rank.
  bool one_process = false;

  /// Whether the map follows from the budgets.
  bool fills_budgets() const { return strategy != Strategy::even && strategy != Strategy::given; }

  /// One more than the highest stage that the budgets or the given map name; at least 1.
  int stages_named() const;
};

/// Reads the map's file, if there is one. In a job, that is collective.
MapRequest read_map_request(Storage& storage, const std::string& device_map,
                            const std::map<std::string, int64_t>& max_memory, int64_t reserve);

Budgets without_reserve(Budgets budgets, int64_t reserve);

}  // namespace tpload
