#include <map>
#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "formats/manifest.h"
#include "formats/readers.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

/// The tensors in each rank's files, by name.
using RankContents = std::map<int, std::unordered_map<std::string, Piece>>;

Piece saved_piece(const Manifest::Tensor& tensor, const Manifest::SavedBox& saved, int rank,
                  const RankContents& contents, const Catalog& catalog) {
  const auto files = contents.find(rank);
  if (files == contents.end() || !files->second.contains(tensor.name)) {
    throw failure("is not in the files of rank ", rank, "; save the folder again");
  }
  const int file = files->second.at(tensor.name).file;
  const View& view = files->second.at(tensor.name).view;
  const Box held{saved.holders.front().at, saved.box.shape};
  if (view.dtype != tensor.dtype || !view.box.contains(held)) {
    throw failure(printable(catalog.files[file].path), " holds it as ", view.dtype, ' ',
                  view.box.shape, ", which does not match; that file comes from another save");
  }
  return {file, view.narrowed(held).moved_to(saved.box.origin)};
}

}  // namespace

void read_saved(Storage& storage, Catalog& catalog) {
  const std::string manifest_path = path_join(catalog.folder, kManifestName);
  const std::string text = storage.read_text(manifest_path);
  const std::string context = printable(manifest_path);
  const Manifest manifest = within(context, [&] { return parse_manifest(text); });
  const auto inside = [&](const std::string& name) {
    return within(context, [&] { return path_inside(catalog.folder, name); });
  };
  catalog.format = "tpload";
  catalog.saved_tp = manifest.tp;
  catalog.layout = manifest.layout;
  catalog.dtype = manifest.dtype;
  catalog.config_path = manifest.config.empty() ? "" : inside(manifest.config);

  // The first replica holds everything.
  std::vector<std::string> paths;
  std::vector<int> ranks;
  for (const auto& [name, rank] : manifest.files) {
    if (rank >= manifest.tp * manifest.pp) continue;
    paths.push_back(inside(name));
    ranks.push_back(rank);
  }
  RankContents contents;
  auto rank = ranks.begin();
  for (const auto& file : read_weight_files(storage, paths, catalog)) {
    auto& held = contents[*rank++];
    for (const StoredTensor& tensor : file) held.emplace(tensor.name, tensor.pieces.front());
  }

  std::set<std::pair<std::size_t, Dims>> tiled;
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    StoredTensor& stored =
        tensors.emplace_back(StoredTensor{tensor.name, tensor.dtype, tensor.shape});
    within([&] { return cat(context, ": tensor ", in_quotes(tensor.name)); },
           [&] {
             checked_bytes(tensor.shape, tensor.dtype);
             const auto& set = manifest.box_sets[tensor.boxes];
             if (tiled.emplace(tensor.boxes, tensor.shape).second) {
               std::vector<Box> boxes;
               for (const Manifest::SavedBox& saved : set) boxes.push_back(saved.box);
               check_tiling(tensor.shape, std::move(boxes));
             }
             for (const Manifest::SavedBox& saved : set) {
               const int holder =
                   tensor.stages.front() * manifest.tp + saved.holders.front().tp_index;
               stored.pieces.push_back(saved_piece(tensor, saved, holder, contents, catalog));
             }
           });
  }
}

}  // namespace tpload
