#include "formats/weight_sets.h"

#include <set>

#include "core/errors.h"
#include "formats/readers.h"
#include "formats/saved/manifest.h"

namespace tpload {
namespace {

/// In transformers' order of preference.
constexpr std::array<std::string_view, 4> kHuggingFaceNames{
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json"};

constexpr std::array<std::string_view, 3> kMistralNames{
    "consolidated.safetensors", "consolidated.safetensors.index.json", "consolidated.pth"};

constexpr std::array<std::string_view, 5> kWeightEndings{".safetensors", ".bin", ".pt", ".pth",
                                                         ".ckpt"};

/// What trainers leave beside the weights, under the same endings.
constexpr std::array<std::string_view, 12> kTrainingFiles{
    ".*",          "training_args*",  "optimizer*",     "scheduler*",
    "rng_state*",  "scaler.pt",       "common.pt",      "*train_state.pt",
    "*.other.pth", "*.optimizer.pth", "rank-specific*", "tokenizer*"};

bool is_index(std::string_view name) {
  return name.ends_with(".json") && !name.starts_with('.') &&
         std::ranges::any_of(kWeightEndings, [&](std::string_view ending) {
           return name.find(std::string(ending) + ".index.") != std::string_view::npos;
         });
}

bool is_weight_file(std::string_view name) {
  return std::ranges::any_of(kWeightEndings, [&](auto end) { return name.ends_with(end); }) &&
         std::ranges::none_of(kTrainingFiles, [&](auto it) { return matches_pattern(it, name); });
}

/// The same for an index and for its parts, wherever each of them puts a variant such as "fp16".
std::set<std::string> naming_words(const std::string& name) {
  const std::vector<std::string> components = split_text(name, '.');
  std::set<std::string> words(components.begin(), components.end());
  words.erase("index");
  words.erase("json");
  return words;
}

bool has_index(const Series& parts, const Entry& folder) {
  const auto words = naming_words(parts.before.substr(0, parts.before.size() - 1) +
                                  parts.after.substr(parts.after.find('.')));
  return std::ranges::any_of(folder.files, [&](const std::string& name) {
    return is_index(name) && naming_words(name) == words;
  });
}

WeightSet unindexed_set(const Series& parts) {
  const bool usual = (parts.before == "model-" || parts.before == "pytorch_model-") &&
                     std::ranges::count(parts.after, '.') == 1;
  return {parts.names, usual, parts.before.starts_with("consolidated"),
          [parts](Storage& storage, Catalog& catalog) {
            parts.check_complete(catalog.folder, {std::min<int64_t>(parts.number(0), 1),
                                                  parts.stated_count().value_or(0) + 1});
            read_rank_files(storage, {parts.names}, catalog);
          }};
}

std::vector<std::string> names_like(const std::vector<std::string>& names,
                                    std::string_view pattern) {
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found),
                       [&](const std::string& name) { return matches_pattern(pattern, name); });
  return found;
}

/// A set whose files the one named `key` describes.
WeightSet described_set(const char* key, std::vector<std::string> files,
                        void (*read)(Storage&, Catalog&)) {
  files.insert(files.begin(), key);
  return {std::move(files), true, false, read};
}

}  // namespace

std::optional<WeightSet> find_training_step(const Entry& folder) {
  const auto read = [](Storage& storage, Catalog& catalog) {
    read_training_step(storage, catalog.folder, catalog);
  };
  const std::vector<std::string> files = names_like(folder.files, "@(*.distcp|__#.metadata)");
  if (folder.has_file(kDcpMetadata) || !files.empty())
    return described_set(kDcpMetadata, files, read);
  if (const auto ranks = megatron_rank_folders(folder); !ranks.empty())
    return WeightSet{ranks, true, false, read};
  return std::nullopt;
}

bool is_part_of_a_set(std::string_view name) {
  return is_index(name) || name.ends_with(".distcp") || name.ends_with(kDcpMetadata) ||
         name == kMegatronTracker || name == kManifestName || name == kUnfinishedMarker ||
         std::ranges::any_of(kWeightEndings, [&](auto end) { return name.ends_with(end); });
}

WeightSet lone_weight_set(const std::string& name) {
  return {
      {name}, false, name.starts_with("consolidated"), [name](Storage& storage, Catalog& catalog) {
        if (name.ends_with(".json")) return read_indexed(storage, name, catalog);
        read_rank_files(storage, {{name}}, catalog);
      }};
}

std::vector<WeightSet> find_weight_sets(const Entry& folder) {
  std::vector<WeightSet> sets;
  const auto add_named = [&](const auto& names) {
    for (const std::string_view name : names) {
      if (!folder.has_file(name)) continue;
      sets.push_back(lone_weight_set(std::string(name)));
      sets.back().conventional = true;
    }
  };
  if (folder.has_file(kManifestName)) {
    sets.push_back(described_set(
        kManifestName, names_like(folder.files, "model-rank-#-part-#.safetensors"), read_saved));
  }
  add_named(kHuggingFaceNames);
  std::ranges::move(find_rank_sets(folder), std::back_inserter(sets));
  if (folder.has_file(kMegatronTracker)) {
    sets.push_back(described_set(kMegatronTracker, {}, read_tracked_step));
  } else if (auto step = find_training_step(folder)) {
    sets.push_back(std::move(*step));
  }
  if (const auto names = names_like(folder.files, kSlicedSafetensors); !names.empty()) {
    const auto read = [names](Storage& storage, Catalog& catalog) {
      read_sliced_safetensors(storage, names, catalog);
    };
    sets.push_back({.names = names, .conventional = true, .read = read, .needs_folder = true});
  }
  add_named(kMistralNames);

  std::set<std::string> claimed;
  for (const WeightSet& set : sets) claimed.insert(set.names.begin(), set.names.end());
  for (const Series& parts : find_series(folder.files, kIndexedParts)) {
    if (!is_weight_file(parts.names.front()) || claimed.contains(parts.names.front())) continue;
    claimed.insert(parts.names.begin(), parts.names.end());
    if (!has_index(parts, folder)) sets.push_back(unindexed_set(parts));
  }
  for (const std::string& name : folder.files) {
    if (!claimed.contains(name) && (is_index(name) || is_weight_file(name))) {
      sets.push_back(lone_weight_set(name));
    }
  }
  return sets;
}

bool travels_with_weights(std::string_view name) {
  if (name.starts_with('.')) return false;
  for (const std::string_view start : {"tokenizer", "vocab.", "chat_template."}) {
    if (name.starts_with(start)) return true;
  }
  for (const std::string_view end :
       {"config.json", "tokens.json", "tokens_map.json", ".model", ".tiktoken"}) {
    if (name.ends_with(end)) return true;
  }
  return name == "params.json" || name == "merges.txt" || name == "tekken.json";
}

}  // namespace tpload
