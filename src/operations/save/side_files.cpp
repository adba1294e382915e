#include "operations/save/side_files.h"

#include <set>

#include "core/wire.h"
#include "formats/readers.h"
#include "formats/saved/manifest.h"
#include "formats/series.h"
#include "formats/weight_files.h"
#include "formats/weight_sets.h"
#include "job/job_storage.h"
#include "store/local/output_file.h"

namespace tpload {
namespace {

/// Past these, it is a run's data or logs rather than a part of the model.
constexpr int64_t kLargestSideFile = 64 * kMiB;
constexpr std::size_t kMostFilesInSubfolder = 256;
constexpr int kDeepestSubfolder = 4;

/// Weights, or what is of no use without some, in forms that tpload does not write.
constexpr const char* kOtherWeights =
    "@(*.gguf|*.h5|*.msgpack|*.onnx|*.onnx_data|*.ot|*.tflite|adapter_config.json)";

/// They hold only for the source's own weight files, or are no part of a model.
constexpr const char* kLeftUnnamed = "@(.*|__pycache__|*.index.*json|checklist.chk|__#.metadata)";

bool holds_weights(std::string_view name) {
  return is_part_of_a_set(name) || matches_pattern(kOtherWeights, name);
}

/// Sorts what is in the source's folder. All ranks come to the same lists.
class SideFiles {
 public:
  SideFiles(Storage& storage, const Checkpoint& checkpoint)
      : storage_(storage), root_(checkpoint.folder) {
    const Entry folder = storage.look(root_);
    // Only a config shows that the folder is the model's own, and not one of all sorts of files.
    if (!folder.has_file("config.json") && !folder.has_file("params.json")) {
      std::ranges::copy_if(folder.files, std::back_inserter(travelling), [](const auto& name) {
        return travels_with_weights(name) && !holds_weights(name);
      });
      if (folder.has_file("adapter_config.json")) left.emplace_back("adapter_config.json");
      return;
    }
    const std::set<std::string> source = names_of_source(checkpoint);
    const auto matters = [&](const std::string& name) {
      return !source.contains(name) && !matches_pattern(kLeftUnnamed, name);
    };
    for (const std::string& name : folder.files) {
      if (matters(name)) (holds_weights(name) ? left : travelling).push_back(name);
    }
    for (const std::string& name : folder.folders) {
      if (matters(name)) add_subfolder(name);
    }
  }

  std::vector<std::string> travelling;
  std::vector<std::string> left;

 private:
  std::set<std::string> names_of_source(const Checkpoint& checkpoint) const {
    std::set<std::string> names = names_within(root_, checkpoint.files);
    names.insert({kManifestName, kMegatronTracker});
    if (checkpoint.format == "megatron_dist") names.insert({"metadata.json", "common.pt"});
    return names;
  }

  /// It travels whole or not at all. One that is being written may be our own output.
  void add_subfolder(const std::string& name) {
    if (storage_.look(path_join(root_, name)).has_file(kUnfinishedMarker)) return;
    std::vector<std::string> files;
    if (list_unless_weighty(name, 1, files)) {
      std::ranges::move(files, std::back_inserter(travelling));
    } else {
      left.push_back(name + '/');
    }
  }

  bool list_unless_weighty(const std::string& name, int depth, std::vector<std::string>& files) {
    const Entry folder = storage_.look(path_join(root_, name));
    if (depth > kDeepestSubfolder || std::ranges::any_of(folder.files, holds_weights)) return false;
    for (const std::string& file : folder.files) {
      if (!file.starts_with('.')) files.push_back(path_join(name, file));
    }
    return files.size() <= kMostFilesInSubfolder &&
           std::ranges::all_of(folder.folders, [&](const std::string& inner) {
             return matches_pattern(kLeftUnnamed, inner) ||
                    list_unless_weighty(path_join(name, inner), depth + 1, files);
           });
  }

  Storage& storage_;
  std::string root_;
};

/// A model's config and tokenizer must be there; anything else that cannot be had is only named.
std::optional<std::string> read_side_file(Storage& storage, const std::string& path) {
  const bool needed = travels_with_weights(name_of(path));
  const auto parser = [&](const File& file) {
    const bool fits = needed || file.size() <= kLargestSideFile;
    return to_wire(fits ? std::optional(file.read({0, file.size()})) : std::nullopt);
  };
  if (needed) return from_wire<std::optional<std::string>>(storage.parse(path, parser));
  const Parsed parsed = storage.parse_each({path}, parser).front();
  if (!parsed.error.empty()) return std::nullopt;
  return from_wire<std::optional<std::string>>(parsed.result);
}

}  // namespace

std::vector<std::string> write_side_files(Job& job, const Checkpoint& checkpoint,
                                          const std::vector<TextFile>& own, OutputFolder& folder) {
  // They come through the job's storage, since only another host may have them.
  JobStorage storage(job, checkpoint.folder);
  SideFiles found(storage, checkpoint);
  for (const std::string& name : found.travelling) {
    if (std::ranges::count(own, name, &TextFile::name) > 0) continue;
    const auto text = read_side_file(storage, path_join(checkpoint.folder, name));
    if (!text) found.left.push_back(name);
    if (text && job.rank() == 0) write_synced(folder.add_file(name), *text);
  }
  if (job.rank() == 0) {
    for (const auto& [name, text] : own) write_synced(folder.add_file(name), text);
  }
  if (found.left.empty()) return {};
  return {cat("not copied, as other weights, too large or unreadable: ",
              printable(join(found.left, ", ", 12)))};
}

}  // namespace tpload
