#include "core/errors.h"
#include "formats/dcp/dcp.h"
#include "formats/readers.h"
#include "formats/same_checkpoint.h"
#include "formats/series.h"

namespace tpload {
namespace {

std::string tracked_folder_name(const std::string& tracker_path, std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\r' || c == '\n' || c == '\t'; });
  if (text == "release") return text;
  if (const auto step = match_numbers("#", text)) return "iter_" + zero_padded(step->front(), 7);
  throw failure(printable(tracker_path), ": holds ", in_quotes(text),
                " where a number or 'release' belongs; correct it, or pass an iter_ folder");
}

}  // namespace

void read_training_step(Storage& storage, const std::string& path, Catalog& catalog) {
  const Entry folder = storage.look(path);
  if (folder.has_file("config.json")) catalog.config_path = path_join(path, "config.json");
  const bool from_megatron = folder.has_file("metadata.json") || folder.has_file("common.pt");
  if (const auto metadata = find_dcp_metadata(storage, path, folder)) {
    read_dcp_tensors(storage, path, *metadata, catalog);
    if (from_megatron || !metadata->megatron_state.empty()) {
      adopt_megatron_dist(storage, path, folder, *metadata, catalog);
    }
  } else if (const auto ranks = megatron_rank_folders(folder); !ranks.empty()) {
    read_megatron(storage, path, ranks, catalog);
  } else {
    throw failure(printable(path), ": has no ", kDcpMetadata, " and no mp_rank_ folder. A copy by ",
                  "wildcard leaves that hidden file behind, and an unfinished save lacks it; copy ",
                  "it too, or save again", from_megatron ? " as torch_dist" : "");
  }
  require_same_checkpoint(path, folder, find_training_step(folder).value(), catalog);
}

void read_tracked_step(Storage& storage, Catalog& catalog) {
  const std::string tracker = path_join(catalog.folder, kMegatronTracker);
  const std::string name = tracked_folder_name(tracker, storage.read_text(tracker));
  bool found = false;
  for (const std::string& step : storage.look(catalog.folder).folders) {
    found |= step == name;
    if (step != name && (step == "release" || match_numbers("iter_#", step))) {
      catalog.other_sets.push_back(step);
    }
  }
  const std::string path = path_join(catalog.folder, name);
  if (!found) {
    throw failure(printable(path), ": is missing, though ", kMegatronTracker,
                  " names it; copy it again", catalog.other_sets.empty() ? "" : ", or pass ",
                  printable(join(catalog.other_sets, " or ", 4)));
  }
  read_training_step(storage, path, catalog);
}

}  // namespace tpload
