#include "operations/save/saved_index.h"

#include <unordered_map>

#include "checkpoint/model_config.h"
#include "core/errors.h"
#include "formats/read_back.h"
#include "operations/save/side_files.h"

namespace tpload {
namespace {

/// All but its files and digests.
Manifest plan_manifest(const Checkpoint& checkpoint, const Placement& placement) {
  const Mesh& mesh = placement.mesh;
  Manifest manifest{mesh.tp,
                    mesh.pp,
                    mesh.dp,
                    checkpoint.layout,
                    config_file_name(checkpoint.config),
                    placement.model_dtype,
                    checkpoint.model ? checkpoint.model->architecture.users_text : ""};
  std::unordered_map<const Slicing*, std::size_t> box_set_of;
  for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) {
    const PlacedTensor& placed = placement.tensors[i];
    const auto [set, fresh] = box_set_of.emplace(placed.slicing.get(), manifest.box_sets.size());
    manifest.tensors.push_back(
        {checkpoint.tensors[i].name, placed.dtype, checkpoint.tensors[i].shape,
         std::vector(placed.stages.begin(), placed.stages.end()), set->second});
    if (!fresh) continue;
    auto& boxes = manifest.box_sets.emplace_back();
    for (const Share& share : placed.slicing->shares) {
      boxes.push_back({share.box});
      for (const auto& [tp_index, at] : share.holders)
        boxes.back().holders.push_back({tp_index, at});
    }
  }
  return manifest;
}

std::string readable_text(const Manifest& manifest) {
  std::string text = format_manifest(manifest);
  within(kManifestName, [&] { read_back_manifest(text); });
  return text;
}

}  // namespace

std::vector<std::string> write_saved_index(Job& job, const Checkpoint& checkpoint,
                                           const Placement& placement,
                                           const std::vector<Manifest::RankFile>& files,
                                           const TensorDigests& digests, OutputFolder& folder) {
  Manifest manifest = plan_manifest(checkpoint, placement);
  manifest.files = gather_items(job, files);
  manifest.digests = digests.combine(job);
  std::vector<TextFile> own;
  if (!manifest.config.empty()) own.push_back({manifest.config, checkpoint.config.text()});
  for (const auto& [name, text] : checkpoint.config.quantizer_files) own.push_back({name, text});
  own.push_back({kManifestName, job.rank() == 0 ? readable_text(manifest) : ""});
  return write_side_files(job, checkpoint, own, folder);
}

}  // namespace tpload
