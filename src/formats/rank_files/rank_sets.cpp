#include <array>

#include "core/lists.h"
#include "formats/readers.h"
#include "formats/saved/manifest.h"
#include "formats/series.h"
#include "formats/weight_sets.h"

namespace tpload {
namespace {

using FilesByRank = std::vector<std::vector<std::string>>;

/// A format with one file for each rank. A second number in the name is how many there are.
struct RankFamily {
  std::string_view format;
  std::string_view pattern;
  bool is_diff = false;
};

constexpr std::array<RankFamily, 4> kRankFamilies{{
    {"meta", "consolidated.@.pth"},
    {"consolidated", "consolidated.@-of-#.model.pth"},
    {"consolidated_diff", "consolidated.@-of-#.model-diff.pth", true},
    {"per_rank", "model@-mp#.safetensors"},
}};

int64_t past_last(const Series& series) { return series.number(series.names.size() - 1) + 1; }

int64_t past_last(const std::vector<Series>& all) {
  int64_t end = 0;
  for (const Series& series : all) end = std::max(end, past_last(series));
  return end;
}

std::vector<std::string> names_of(const std::vector<Series>& all) {
  std::vector<std::string> names;
  for (const Series& series : all) std::ranges::copy(series.names, std::back_inserter(names));
  return names;
}

WeightSet family_set(const RankFamily& family, const Series& ranks) {
  return {
      ranks.names, true, ranks.before == "consolidated.",
      [family, ranks](Storage& storage, Catalog& catalog) {
        ranks.check_complete(catalog.folder, {0, ranks.stated_count().value_or(past_last(ranks))});
        const auto files =
            transformed(ranks.names, [](const auto& name) { return std::vector{name}; });
        catalog.format = family.format;
        catalog.is_diff = family.is_diff;
        read_rank_files(storage, files, catalog);
      }};
}

/// vLLM's attention layers keep the scales of their KV cache in buffers that no model file has.
void skip_cache_scales(Catalog& catalog) {
  for (std::vector<StoredTensor>& shard : catalog.shards) {
    std::erase_if(shard, [&](const StoredTensor& tensor) {
      const bool scale = tensor.name.ends_with("_scale") && tensor.shape.empty() &&
                         tensor.name.find("attn._") != std::string::npos;
      if (scale) catalog.skipped.push_back(tensor.name);
      return scale;
    });
  }
}

WeightSet vllm_set(const std::vector<Series>& ranks) {
  return {names_of(ranks), true, false, [ranks](Storage& storage, Catalog& catalog) {
            FilesByRank files;
            std::vector<std::string> first_parts;
            // Ranks hold equal slices, so each of them fills as many parts.
            for (const Series& parts : ranks) {
              parts.check_complete(catalog.folder, {0, past_last(ranks)});
              files.push_back(parts.names);
              first_parts.push_back(parts.names.front());
            }
            for (const Series& each : find_series(first_parts, "model-rank-@-*")) {
              each.check_complete(catalog.folder, {0, std::ssize(ranks)});
            }
            catalog.format = catalog.layout = "vllm";
            read_rank_files(storage, files, catalog);
            skip_cache_scales(catalog);
          }};
}

/// Some tensors in slices, in "-TP-000" and on; the others whole, in "-TP-common".
WeightSet partly_sliced_set(const std::vector<Series>& sliced, const Entry& folder) {
  std::vector<std::string> whole;
  std::ranges::copy_if(folder.files, std::back_inserter(whole), [](const std::string& name) {
    return name.ends_with("-TP-common.safetensors") && !name.starts_with('.');
  });
  WeightSet set{names_of(sliced), true, false, [sliced, whole](Storage& storage, Catalog& catalog) {
                  FilesByRank files{whole};
                  for (const Series& ranks : sliced) {
                    ranks.check_complete(catalog.folder, {0, past_last(sliced)});
                    files.resize(ranks.names.size());
                    for (std::size_t rank = 0; rank < files.size(); ++rank) {
                      files[rank].push_back(ranks.names[rank]);
                    }
                  }
                  catalog.format = "per_rank";
                  read_rank_files(storage, files, catalog);
                }};
  std::ranges::copy(whole, std::back_inserter(set.names));
  return set;
}

}  // namespace

std::vector<WeightSet> find_rank_sets(const Entry& folder) {
  std::vector<WeightSet> sets;
  for (const RankFamily& family : kRankFamilies) {
    for (const Series& ranks : find_series(folder.files, family.pattern)) {
      sets.push_back(family_set(family, ranks));
    }
  }
  if (!folder.has_file(kManifestName)) {
    const auto ranks = find_series(folder.files, "model-rank-#-part-@.safetensors");
    if (!ranks.empty()) sets.push_back(vllm_set(ranks));
  }
  if (const auto sliced = find_series(folder.files, "*-TP-@.safetensors"); !sliced.empty()) {
    sets.push_back(partly_sliced_set(sliced, folder));
  }
  // No convention ranks these above each other.
  for (WeightSet& set : sets) set.conventional = sets.size() == 1;
  return sets;
}

}  // namespace tpload
