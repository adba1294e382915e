#include "formats/open_catalog.h"

#include <unordered_set>

#include "core/address.h"
#include "core/errors.h"
#include "core/json.h"
#include "formats/readers.h"
#include "formats/same_checkpoint.h"
#include "formats/saved/manifest.h"
#include "formats/weight_files.h"
#include "formats/weight_sets.h"

namespace tpload {
namespace {

Error no_weights_error(Storage& storage, const std::string& path, const Entry& folder) {
  constexpr std::size_t kMostSearched = 32;
  std::vector<std::string> nearby;
  for (std::size_t i = 0; i < std::min(folder.folders.size(), kMostSearched); ++i) {
    const std::string inner = path_join(path, folder.folders[i]);
    const Entry entry = storage.look(inner);
    if (!find_weight_sets(entry).empty() || folder.folders[i] == "snapshots") {
      nearby.push_back(printable(inner));
    }
  }
  std::vector<std::string> held;
  for (const auto* names : {&folder.files, &folder.folders}) {
    for (const std::string& name : *names) held.push_back(printable(name));
  }
  return failure(printable(path), ": holds no checkpoint. Looked for model.safetensors, ",
                 "pytorch_model.bin, an index of either, consolidated.00.pth, .metadata, ",
                 "mp_rank_00 and other weight files; ",
                 held.empty() ? "the folder is empty" : "found " + join(held, ", ", 8),
                 nearby.empty() ? "" : ". Did you mean " + join(nearby, " or ", 4) + "?");
}

/// The file that config.json tells transformers to load; empty if it names none.
std::string configured_weights(Storage& storage, const std::string& path, const Entry& folder) {
  if (!folder.has_file("config.json") || folder.has_file(kManifestName)) return "";
  const std::string config_path = path_join(path, "config.json");
  const std::string text = storage.read_text(config_path);
  return within(printable(config_path), [&] {
    const SortedJson config = parse_json(text);
    const auto field =
        config.is_object() ? JsonField(config).find("transformers_weights") : std::nullopt;
    if (!field) return std::string();
    if (storage.look(path_inside(path, field->text())).kind != Entry::Kind::file) {
      throw failure("transformers_weights names ", in_quotes(field->text()),
                    ", which is missing; download it, or pass the file to load");
    }
    return field->text();
  });
}

/// One of Megatron's rank folders stands for all of them, as one shard's file does.
bool is_in_megatron_rank(const std::string& path, const Entry& folder, const std::string& named) {
  return is_megatron_rank_folder(name_of(folder_of(path_join(path, "")))) &&
         (named.empty() ? folder.has_file(kMegatronRankFile) : named == kMegatronRankFile);
}

/// Every rank's file skips the same things.
void drop_repeats(std::vector<std::string>& names) {
  std::unordered_set<std::string> seen;
  std::erase_if(names, [&](const std::string& name) { return !seen.insert(name).second; });
}

WeightSet choose_set(Storage& storage, const std::string& path, const Entry& folder,
                     const std::string& named, Catalog& catalog) {
  std::vector<WeightSet> sets = find_weight_sets(folder);
  auto chosen = sets.begin();
  if (!named.empty()) {
    chosen = std::ranges::find_if(
        sets, [&](const WeightSet& set) { return std::ranges::count(set.names, named) > 0; });
  } else if (sets.empty()) {
    throw no_weights_error(storage, path, folder);
  }
  for (auto set = sets.begin(); set != sets.end(); ++set) {
    if (set != chosen) catalog.other_sets.push_back(set->names.front());
  }
  if (chosen == sets.end()) return lone_weight_set(named);
  if (!named.empty() && chosen->needs_folder) {
    throw refusal(printable(path), ": holds one rank's slices; pass its folder, with every rank's ",
                  "files and no other checkpoint in it");
  }
  if (named.empty() && !chosen->conventional && sets.size() > 1) {
    throw refusal(printable(path), ": holds several checkpoints; pass one of ",
                  printable(chosen->names.front() + ", " + join(catalog.other_sets, ", ", 8)));
  }
  return std::move(*chosen);
}

}  // namespace

Catalog open_catalog(Storage& storage, const std::string& path) {
  Entry folder = storage.look(path);
  if (folder.kind == Entry::Kind::missing) {
    throw failure(printable(path), ": ", folder.cause,
                  path.starts_with('/') || path.starts_with('.') || is_address(path)
                      ? ""
                      : " (a model id must already be in the Hugging Face cache)");
  }
  require_same_kind(folder);
  Catalog catalog;
  catalog.folder = path;
  std::string named;
  if (folder.kind == Entry::Kind::file) {
    named = name_of(path);
    catalog.folder = folder_of(path);
    folder = storage.look(catalog.folder);
    // A server that lists nothing is asked only for the usual names.
    if (!folder.has_file(named)) {
      folder.files.insert(std::ranges::upper_bound(folder.files, named, natural_less), named);
    }
  }
  if (is_in_megatron_rank(catalog.folder, folder, named)) {
    return open_catalog(storage, folder_of(folder_of(path_join(catalog.folder, ""))));
  }
  if (folder.has_file(kUnfinishedMarker)) {
    throw failure(printable(catalog.folder), ": holds ", kUnfinishedMarker,
                  ", so its save never finished; run that command again");
  }

  const bool given_a_folder = named.empty();
  if (given_a_folder) named = configured_weights(storage, path, folder);
  const WeightSet set = choose_set(storage, path, folder, named, catalog);
  for (const char* name : {"config.json", "params.json"}) {
    if (folder.has_file(name) && (catalog.config_path.empty() || set.prefers_params_json)) {
      catalog.config_path = path_join(catalog.folder, name);
    }
  }
  set.read(storage, catalog);
  if (given_a_folder) require_same_checkpoint(path, folder, set, catalog);
  drop_repeats(catalog.skipped);
  if (std::ranges::all_of(catalog.shards, [](const auto& shard) { return shard.empty(); })) {
    throw failure(printable(path_join(catalog.folder, set.names.front())),
                  ": holds no tensors; pass the model's weights");
  }
  return catalog;
}

}  // namespace tpload
