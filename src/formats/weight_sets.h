#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/catalog.h"
#include "io/storage.h"

namespace tpload {

/// Files in a folder that make one checkpoint together.
struct WeightSet {
  /// Passing any of these as the checkpoint chooses the set; the first stands for it.
  std::vector<std::string> names;

  /// Whether its name is a convention, so that it may be preferred to others without asking.
  bool conventional = false;

  bool prefers_params_json = false;
  std::function<void(Storage&, Catalog&)> read;
};

/// The sets in a folder, the preferred one first. docs/formats.md gives the rule.
std::vector<WeightSet> find_weight_sets(const Entry& folder);

/// An index or a single file, whatever lies beside it.
WeightSet lone_weight_set(const std::string& name);

/// The numbers in `name`, if it matches a pattern in which '#' stands for a run of digits.
std::optional<std::vector<int64_t>> match_numbers(std::string_view pattern, std::string_view name);

}  // namespace tpload
