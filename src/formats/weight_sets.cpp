#include "formats/weight_sets.h"

#include <array>
#include <map>
#include <set>

#include "core/errors.h"
#include "formats/manifest.h"
#include "formats/readers.h"

namespace tpload {
namespace {

/// In transformers' order of preference.
constexpr std::array<std::string_view, 4> kHuggingFaceNames{
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json"};

constexpr std::array<std::string_view, 3> kMistralNames{
    "consolidated.safetensors", "consolidated.safetensors.index.json", "consolidated.pth"};

/// A format with a file for each tensor-parallel rank. The first number is the rank.
struct RankFamily {
  std::string_view format;
  std::string_view pattern;
};

constexpr std::array<RankFamily, 1> kRankFamilies{{{"meta", "consolidated.#.pth"}}};

bool is_index(std::string_view name) {
  return name.ends_with(".json") && name.find(".index.") != std::string_view::npos;
}

bool is_weight_file(std::string_view name) {
  for (const std::string_view other :
       {".", "training_args", "optimizer", "scheduler", "rng_state"}) {
    if (name.starts_with(other)) return false;
  }
  return name.ends_with(".safetensors") || name.ends_with(".bin") || name.ends_with(".pt") ||
         name.ends_with(".pth") || name.ends_with(".ckpt");
}

/// As in model-00001-of-00005.safetensors: a part of what an index describes.
bool is_indexed_part(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  constexpr std::string_view kNumbering = "-00001-of-00005";
  return name.find("-of-") != std::string_view::npos && dot != std::string_view::npos &&
         dot >= kNumbering.size() &&
         match_numbers("-#-of-#", name.substr(dot - kNumbering.size(), kNumbering.size()));
}

std::vector<std::vector<std::string>> files_by_rank(const RankFamily& family,
                                                    const std::vector<std::string>& names,
                                                    const std::string& folder) {
  std::vector<std::vector<std::string>> ranks;
  for (const std::string& name : names) {
    const int64_t rank = match_numbers(family.pattern, name).value().front();
    if (rank < std::ssize(ranks)) {
      throw failure(printable(path_join(folder, name)), " and ", printable(ranks.back().front()),
                    " are both shard ", rank, "; remove one");
    }
    if (rank > std::ssize(ranks)) {
      std::string lacking(family.pattern);
      lacking.replace(lacking.find('#'), 1, cat(ranks.size() < 10 ? "0" : "", ranks.size()));
      throw failure(printable(path_join(folder, lacking)), ": is missing, though ", printable(name),
                    " is there; copy or download it again");
    }
    ranks.push_back({name});
  }
  return ranks;
}

std::optional<WeightSet> family_set(const RankFamily& family, const Entry& folder) {
  WeightSet set{.conventional = true, .prefers_params_json = true};
  for (const std::string& name : folder.files) {
    if (match_numbers(family.pattern, name)) set.names.push_back(name);
  }
  if (set.names.empty()) return std::nullopt;
  set.read = [family, names = set.names](Storage& storage, Catalog& catalog) {
    catalog.format = family.format;
    read_rank_files(storage, files_by_rank(family, names, catalog.folder), catalog);
  };
  return set;
}

WeightSet saved_set(const Entry& folder) {
  WeightSet set{{kManifestName}, true, false, read_saved};
  for (const std::string& name : folder.files) {
    if (match_numbers("model-rank-#-part-#.safetensors", name)) set.names.push_back(name);
  }
  return set;
}

}  // namespace

std::optional<std::vector<int64_t>> match_numbers(std::string_view pattern, std::string_view name) {
  std::vector<int64_t> numbers;
  for (const char expected : pattern) {
    std::size_t length = 1;
    if (expected == '#') {
      length = std::min(name.find_first_not_of("0123456789"), name.size());
      const auto number = parse_integer(name.substr(0, length));
      if (!number) return std::nullopt;
      numbers.push_back(*number);
    } else if (!name.starts_with(expected)) {
      return std::nullopt;
    }
    name.remove_prefix(length);
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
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
  if (folder.has_file(kManifestName)) sets.push_back(saved_set(folder));
  add_named(kHuggingFaceNames);
  for (const RankFamily& family : kRankFamilies) {
    if (auto set = family_set(family, folder)) sets.push_back(std::move(*set));
  }
  add_named(kMistralNames);

  std::set<std::string> claimed;
  for (const WeightSet& set : sets) claimed.insert(set.names.begin(), set.names.end());
  for (const std::string& name : folder.files) {
    if (!claimed.contains(name) &&
        (is_index(name) || (is_weight_file(name) && !is_indexed_part(name)))) {
      sets.push_back(lone_weight_set(name));
    }
  }
  return sets;
}

}  // namespace tpload
