#include "operations/inspect/inspect.h"

#include "core/json.h"
#include "core/lists.h"
#include "formats/checkpoint_path.h"
#include "pipeline/settings.h"
#include "placement/division.h"

namespace tpload {

Checkpoint inspect_checkpoint(const std::string& path, const Options& options) {
  LocalStorage storage;
  return open_checkpoint(storage, resolve_checkpoint_path(path), open_settings(options));
}

std::string inspection_json(const Checkpoint& checkpoint) {
  Json files = Json::array();
  for (const auto& [path, size] : checkpoint.files)
    files.push_back({{"path", path}, {"bytes", size}});
  Json tensors = Json::array();
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"dtype", info(tensor.dtype).name},
                       {"shape", to_json(tensor.shape)},
                       {"pieces", tensor.pieces.size()},
                       {"split_axis", tensor.split ? Json(tensor.split->axis) : Json()},
                       {"tied", transformed(tensor.ties, &LogicalTensor::Tie::name)}});
  }
  return dump_json({{"path", checkpoint.folder},
                    {"format", checkpoint.format},
                    {"layout", checkpoint.model ? Json(checkpoint.layout) : Json()},
                    {"architecture",
                     checkpoint.model ? Json(checkpoint.model->architecture.name) : Json()},
                    {"dtype", checkpoint.dtype ? Json(info(*checkpoint.dtype).name) : Json()},
                    {"dtype_source", checkpoint.dtype_source},
                    {"shards", checkpoint.saved_tp},
                    {"bytes", checkpoint.bytes()},
                    {"tp_sizes", workable_tp_sizes(checkpoint, {})},
                    {"skipped", checkpoint.skipped},
                    {"missing", checkpoint.missing},
                    {"other_sets", checkpoint.other_sets},
                    {"files", std::move(files)},
                    {"tensors", std::move(tensors)}}) +
         '\n';
}

}  // namespace tpload
