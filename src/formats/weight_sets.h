#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/catalog.h"
#include "formats/series.h"
#include "store/storage.h"

namespace tpload {

/// Files in a folder that make one checkpoint together.
struct WeightSet {
  /// Passing any of these as the checkpoint chooses the set; the first stands for it.
  std::vector<std::string> names;

  /// Whether its name is a convention, so that it may be preferred to others without asking.
  bool conventional = false;

  bool prefers_params_json = false;
  std::function<void(Storage&, Catalog&)> read;

  /// Its files look like checkpoints of their own, so one of them does not stand for all.
  bool needs_folder = false;
};

/// The sets in a folder, the preferred one first. docs/formats.md gives the rule.
std::vector<WeightSet> find_weight_sets(const Entry& folder);

/// Those of the formats that have files for each tensor-parallel rank, side by side.
std::vector<WeightSet> find_rank_sets(const Entry& folder);

/// That of one step of a training run, from torch.distributed.checkpoint or from Megatron.
std::optional<WeightSet> find_training_step(const Entry& folder);

/// Whether a file of this name would hold weights, or say where they are.
bool is_part_of_a_set(std::string_view name);

/// An index or a single file, whatever lies beside it.
WeightSet lone_weight_set(const std::string& name);

/// Whether it is a model's config or part of its tokenizer, by its name.
bool travels_with_weights(std::string_view name);

}  // namespace tpload
