#include "formats/saved/saved.h"

#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "formats/readers.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

std::string describe_stray(const std::string& path, const FileContents& found,
                           const Manifest::RankFile& listed) {
  return cat(
      printable(path), ": is labelled ", in_quotes(found.label), ", and should ",
      listed.label.empty() ? "have no label" : "be " + in_quotes(listed.label),
      found.tensors.empty() ? "" : "; its first tensor is " + in_quotes(found.tensors[0].name));
}

/// A manifest, and the headers of the files that it lists.
class SavedFolder {
 public:
  /// Adds the files to `catalog`: all, or those of the first replica, which holds everything.
  SavedFolder(Storage& storage, Catalog& catalog, bool all_replicas)
      : catalog_(catalog),
        context_(printable(path_join(catalog.folder, kManifestName))),
        manifest_(read_manifest(storage, catalog.folder)) {
    std::vector<Manifest::RankFile> files = manifest_.files;
    std::erase_if(files, [&](const Manifest::RankFile& file) {
      return !all_replicas && file.rank >= manifest_.tp * manifest_.pp;
    });
    read_headers(storage, files);
  }

  const Manifest& manifest() const { return manifest_; }

  std::string path_of(const std::string& name) const {
    return within(context_, [&] { return path_inside(catalog_.folder, name); });
  }

  /// Each box comes from its first holder.
  StoredTensor loaded(const Manifest::Tensor& tensor) {
    StoredTensor stored{tensor.name, tensor.dtype, tensor.shape};
    within([&] { return context(tensor); }, [&] { check_boxes(tensor); });
    for (const Manifest::SavedBox& saved : manifest_.box_sets[tensor.boxes])
      stored.pieces.push_back(piece(tensor, saved, tensor.stages.front(), saved.holders.front()));
    return stored;
  }

  std::vector<Piece> other_copies(const Manifest::Tensor& tensor) const {
    std::vector<Piece> copies;
    for (const Manifest::SavedBox& saved : manifest_.box_sets[tensor.boxes]) {
      bool is_first = true;
      for (int replica = 0; replica < manifest_.dp; ++replica) {
        for (const int stage : tensor.stages) {
          for (const Manifest::Holder& holder : saved.holders) {
            if (std::exchange(is_first, false)) continue;
            copies.push_back(piece(tensor, saved, replica * manifest_.pp + stage, holder));
          }
        }
      }
    }
    return copies;
  }

 private:
  void read_headers(Storage& storage, const std::vector<Manifest::RankFile>& files) {
    const auto paths = transformed(files, [&](const auto& file) { return path_of(file.name); });
    const auto parser = [](const File& file) { return to_wire(read_file_contents(file)); };
    const int first = static_cast<int>(catalog_.files.size());
    const std::vector<std::string> headers = parse_weight_files(storage, paths, catalog_, parser);
    std::vector<std::string> strays;
    for (int i = 0; i < std::ssize(files); ++i) {
      const auto contents = from_wire<FileContents>(headers[i]);
      if (!contents.label.empty() && contents.label != files[i].label)
        strays.push_back(describe_stray(paths[i], contents, files[i]));
      auto& held = contents_[files[i].rank];
      for (const auto& [name, view] : contents.tensors) held.emplace(name, Piece{first + i, view});
    }
    if (strays.empty()) return;
    throw failure(context_, ": lists other files than these, which have been swapped or come from ",
                  "another save; put the right ones in their places, or save again:\n  ",
                  join(strays, "\n  ", 8));
  }

  std::string context(const Manifest::Tensor& tensor) const {
    return cat(context_, ": tensor ", in_quotes(tensor.name));
  }

  void check_boxes(const Manifest::Tensor& tensor) {
    checked_bytes(tensor.shape, tensor.dtype);
    if (!tiled_.emplace(tensor.boxes, tensor.shape).second) return;
    check_tiling(tensor.shape,
                 transformed(manifest_.box_sets[tensor.boxes], &Manifest::SavedBox::box));
  }

  Piece piece(const Manifest::Tensor& tensor, const Manifest::SavedBox& saved, int tp_group,
              const Manifest::Holder& holder) const {
    const int rank = tp_group * manifest_.tp + holder.tp_index;
    const auto files = contents_.find(rank);
    if (files == contents_.end() || !files->second.contains(tensor.name)) {
      throw failure(context(tensor), ": is not in the files of rank ", rank, " (",
                    rank_file_name(rank, 0), " and any further parts); save the folder again");
    }
    const Piece& whole = files->second.at(tensor.name);
    const Box held{holder.at, saved.box.shape};
    if (whole.view.dtype != tensor.dtype || !whole.view.box.contains(held)) {
      throw failure(context(tensor), ": ", printable(catalog_.files[whole.file].path),
                    " holds it as ", whole.view.dtype, ' ', whole.view.box.shape,
                    ", which does not match; that file comes from another save or rank");
    }
    return {whole.file, whole.view.narrowed(held).moved_to(saved.box.origin)};
  }

  Catalog& catalog_;
  std::string context_;
  Manifest manifest_;
  std::map<int, std::unordered_map<std::string, Piece>> contents_;  ///< By rank, then by name.
  std::set<std::pair<std::size_t, Dims>> tiled_;
};

}  // namespace

Manifest read_manifest(Storage& storage, const std::string& folder) {
  const std::string path = path_join(folder, kManifestName);
  const std::string text = storage.read_text(path);
  return within(printable(path), [&] { return parse_manifest(text); });
}

void read_saved(Storage& storage, Catalog& catalog) {
  SavedFolder folder(storage, catalog, false);
  const Manifest& manifest = folder.manifest();
  catalog.format = "tpload";
  catalog.saved_tp = manifest.tp;
  catalog.layout = manifest.layout;
  catalog.dtype = manifest.dtype;
  catalog.architecture = manifest.architecture;
  catalog.config_path = manifest.config.empty() ? "" : folder.path_of(manifest.config);
  catalog.digests.insert(manifest.digests.begin(), manifest.digests.end());
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  for (const Manifest::Tensor& tensor : manifest.tensors) tensors.push_back(folder.loaded(tensor));
}

SavedReplicas read_saved_replicas(Storage& storage, const std::string& folder_path) {
  Catalog catalog;
  catalog.folder = folder_path;
  SavedFolder folder(storage, catalog, true);
  SavedReplicas saved{catalog.files};
  for (const Manifest::Tensor& tensor : folder.manifest().tensors)
    saved.tensors.push_back({folder.loaded(tensor), folder.other_copies(tensor)});
  return saved;
}

}  // namespace tpload
