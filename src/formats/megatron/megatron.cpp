#include <set>
#include <utility>

#include "core/json.h"
#include "core/wire.h"
#include "formats/megatron/megatron_args.h"
#include "formats/megatron/megatron_numbering.h"
#include "formats/readers.h"
#include "formats/series.h"
#include "formats/torch/torch_save.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

struct MegatronFile {
  MegatronRun run;
  std::vector<FileContents> chunks;  ///< One for each virtual stage.
  std::vector<std::string> skipped;

  auto fields() { return std::tie(run, chunks, skipped); }
};

MegatronFile megatron_file_of(const PyValue& saved, const StorageFinder& find_storage) {
  MegatronFile result{read_megatron_run(saved)};
  std::set<std::string, std::less<>> model_keys;
  std::size_t entries = 0;
  const auto add_chunk = [&](const std::string& key) {
    const PyValue* model = saved.find(key);
    if (model == nullptr) return false;
    const FileContents& chunk = result.chunks.emplace_back(read_state_dict(*model, find_storage));
    check_tensors_in_file(entries += chunk.tensors.size() + chunk.skipped.size());
    return model_keys.insert(key).second;
  };
  if (!add_chunk("model")) {
    constexpr std::size_t kMostVirtualStages = 256;
    while (model_keys.size() < kMostVirtualStages && add_chunk(cat("model", model_keys.size()))) {
    }
  }
  if (result.chunks.empty()) throw failure("holds no 'model'; copy the file that has the weights");
  for (const FileTensor& tensor : result.chunks.front().tensors) {
    const bool old_name = tensor.name.find("query_key_value") != std::string::npos;
    if (old_name && !result.run.versioned) throw old_megatron_version();
  }
  saved.each_member([&](const PyValue& key, const PyValue&) {
    if (!model_keys.contains(key.text)) list_skipped(result.skipped, key.text);
  });
  return result;
}

std::string parse_megatron_file(const File& file) {
  reject_impostors(file);
  std::string result;
  visit_torch_save(file, {0, file.size()}, [&](const PyValue& saved, const StorageFinder& finder) {
    result = to_wire(megatron_file_of(saved, finder));
  });
  return result;
}

std::optional<std::vector<int64_t>> megatron_rank_numbers(const std::string& name) {
  for (const char* pattern : {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"}) {
    if (auto numbers = match_numbers(pattern, name)) return numbers;
  }
  return std::nullopt;
}

/// How many ranks of each kind there are, and which of them the folders' names count.
struct MegatronGrid {
  int64_t tp = 1;
  int64_t stages = 1;
  int64_t expert_ranks = 1;
  bool names_stage = false;
  bool names_expert_rank = false;

  std::string folder(int64_t rank, int64_t stage, int64_t expert_rank) const {
    return cat("mp_rank_", zero_padded(rank, 2), names_stage ? '_' + zero_padded(stage, 3) : "",
               names_expert_rank ? '_' + zero_padded(expert_rank, 3) : "");
  }
};

/// The sizes in `args` count; the folders give those that it lacks.
MegatronGrid megatron_grid(const MegatronRun& run, const std::vector<std::string>& folders) {
  std::vector<int64_t> seen;
  for (const std::string& name : folders) {
    const auto numbers = megatron_rank_numbers(name).value_or(std::vector<int64_t>());
    seen.resize(std::max(seen.size(), numbers.size()));
    for (std::size_t i = 0; i < numbers.size(); ++i) seen[i] = std::max(seen[i], numbers[i] + 1);
  }
  MegatronGrid grid{.tp = run.tp > 0 ? run.tp : seen.front()};
  grid.names_expert_rank = run.expert_ranks > 1 || seen.size() == 3;
  grid.names_stage = run.stages > 1 || seen.size() > (grid.names_expert_rank ? 2U : 1U);
  if (grid.names_stage) grid.stages = run.stages > 0 ? run.stages : seen[1];
  if (grid.names_expert_rank) {
    grid.expert_ranks = run.expert_ranks > 0 ? run.expert_ranks : seen.back();
  }
  return grid;
}

class MegatronReader {
 public:
  MegatronReader(std::string path, Catalog& catalog) : path_(std::move(path)), catalog_(catalog) {}

  void read(Storage& storage, const std::vector<std::string>& folders) {
    read_files(storage, folders);
    grid_ = megatron_grid(run(), folders);
    check_folders();
    for (int64_t rank = 0; rank < grid_.tp; ++rank) catalog_.shards.push_back(shard(rank));
    catalog_.format = "megatron";
    catalog_.saved_tp = static_cast<int>(grid_.tp);
    catalog_.pads_vocabulary = true;
    catalog_.megatron_args = run().args;
  }

 private:
  const MegatronRun& run() const { return files_.front().run; }
  std::string shown(int file) const { return printable(catalog_.files[file].path); }

  void read_files(Storage& storage, const std::vector<std::string>& folders) {
    // For a while, Megatron kept the distributed optimizer's state in a file of its own.
    const Entry first = storage.look(path_join(path_, folders.front()));
    const char* name = first.has_file("model_rng.pt") ? "model_rng.pt" : kMegatronRankFile;
    std::vector<std::string> paths;
    for (const std::string& folder : folders) {
      file_of_.emplace(folder, static_cast<int>(paths.size()));
      paths.push_back(path_join(path_join(path_, folder), name));
    }
    for (const auto& result : parse_weight_files(storage, paths, catalog_, parse_megatron_file)) {
      MegatronFile& file = files_.emplace_back(from_wire<MegatronFile>(result));
      if (file.run.sizes() != run().sizes() || file.chunks.size() != files_.front().chunks.size()) {
        throw different_saves(catalog_, static_cast<int>(files_.size()) - 1);
      }
      if (files_.size() > 1) note_varying_args(std::exchange(file.run.args, {}));
      std::ranges::copy(file.skipped, std::back_inserter(catalog_.skipped));
    }
  }

  /// Some, such as `rank`, vary within one save. Which must not is for the settings' table to say.
  void note_varying_args(const std::string& latest) {
    if (latest == run().args) return;
    const int file = static_cast<int>(files_.size()) - 1;
    if (latest.empty() || run().args.empty()) throw different_saves(catalog_, file);
    for (const SortedJson& change : SortedJson::diff(parse_json(run().args), parse_json(latest)))
      catalog_.varying_args.emplace(split_text(JsonField(change).at("path").text(), '/')[1], file);
  }

  void check_folders() const {
    if (run().experts > 0 && run().expert_tp > 0 && run().expert_tp != grid_.tp) {
      throw failure(shown(0), ": its experts are split ", run().expert_tp, " ways and the rest ",
                    grid_.tp, " ways; save the checkpoint with --ckpt-format torch_dist");
    }
    const std::string sizes = cat(", though the checkpoint was saved at tp ", grid_.tp, " with ",
                                  counted(grid_.stages, "pipeline stage"), " and ",
                                  counted(grid_.expert_ranks, "expert rank"));
    std::map<std::string, int> spare = file_of_;
    for (int64_t rank = 0; rank < grid_.tp; ++rank) {
      for (int64_t stage = 0; stage < grid_.stages; ++stage) {
        for (int64_t expert_rank = 0; expert_rank < grid_.expert_ranks; ++expert_rank) {
          const std::string folder = grid_.folder(rank, stage, expert_rank);
          if (spare.erase(folder) > 0) continue;
          throw failure(printable(path_join(path_, folder)), ": is missing", sizes,
                        "; copy it again");
        }
      }
    }
    if (!spare.empty()) {
      throw failure(printable(path_join(path_, spare.begin()->first)), ": is there", sizes,
                    "; it belongs to another save, so remove it");
    }
  }

  /// Virtual stages go round the pipeline: every stage's first, then every stage's second.
  std::vector<StoredTensor> shard(int64_t rank) {
    std::vector<StoredTensor> tensors;
    std::set<std::string> names;
    LayerNumbering numbering;
    for (std::size_t chunk = 0; chunk < files_.front().chunks.size(); ++chunk) {
      for (int64_t stage = 0; stage < grid_.stages; ++stage) {
        const std::string file = shown(file_of_.at(grid_.folder(rank, stage, 0)));
        std::vector<StoredTensor> held = stage_tensors(rank, stage, chunk);
        within(file, [&] { numbering.renumber(held); });
        for (StoredTensor& tensor : held) {
          if (is_copy_of_embedding(tensor.name, stage)) {
            catalog_.skipped.push_back(tensor.name);
          } else if (names.insert(tensor.name).second) {
            tensors.push_back(std::move(tensor));
          } else {
            throw failure(file, ": tensor ", in_quotes(tensor.name),
                          " is in an earlier stage too; ",
                          "save the checkpoint again, with its args");
          }
        }
      }
    }
    check_layer_count(numbering);
    return tensors;
  }

  std::vector<StoredTensor> stage_tensors(int64_t rank, int64_t stage, std::size_t chunk) {
    std::vector<StoredTensor> tensors;
    for (int64_t expert_rank = 0; expert_rank < grid_.expert_ranks; ++expert_rank) {
      const int file = file_of_.at(grid_.folder(rank, stage, expert_rank));
      auto held = take_tensors(std::move(files_[file].chunks[chunk]), file, catalog_);
      within(shown(file), [&] { renumber_experts(held, expert_rank, grid_.expert_ranks); });
      std::ranges::move(held, std::back_inserter(tensors));
    }
    return tensors;
  }

  /// The last stage of a tied model keeps its own copy, which training holds equal.
  bool is_copy_of_embedding(const std::string& name, int64_t stage) const {
    return name.starts_with("word_embeddings_for_head.") ||
           (run().tied && stage > 0 && name == "output_layer.weight");
  }

  void check_layer_count(const LayerNumbering& numbering) const {
    if (run().layers == 0 || numbering.layers().size() != 1) return;
    if (const int64_t held = numbering.layers().begin()->second; held != run().layers) {
      throw failure(printable(path_), ": its stages hold ", counted(held, "layer"),
                    ", and its args say ", run().layers, "; copy the whole folder again");
    }
  }

  std::string path_;
  Catalog& catalog_;
  std::vector<MegatronFile> files_;  ///< As in the catalog.
  std::map<std::string, int> file_of_;
  MegatronGrid grid_;
};

}  // namespace

bool is_megatron_rank_folder(const std::string& name) {
  return megatron_rank_numbers(name).has_value();
}

std::vector<std::string> megatron_rank_folders(const Entry& folder) {
  std::vector<std::string> names;
  std::ranges::copy_if(folder.folders, std::back_inserter(names), is_megatron_rank_folder);
  return names;
}

void read_megatron(Storage& storage, const std::string& path,
                   const std::vector<std::string>& rank_folders, Catalog& catalog) {
  MegatronReader(path, catalog).read(storage, rank_folders);
}

}  // namespace tpload
