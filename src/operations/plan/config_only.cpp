#include "operations/plan/config_only.h"

#include "checkpoint/bind.h"
#include "checkpoint/relayout.h"
#include "core/errors.h"
#include "formats/saved/manifest.h"
#include "formats/weight_sets.h"

namespace tpload {
namespace {

Catalog promised_catalog(const Model& model, DType dtype) {
  Catalog catalog{.files = {{"model.safetensors"}}};
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  int64_t& end = catalog.files.front().size;
  for (const ModelTensor& tensor : model.tensors) {
    if (!tensor.is_required()) continue;
    const View view = View::dense(Box::whole(tensor.shape), dtype, end);
    tensors.push_back({tensor.name, dtype, tensor.shape, {{0, view}}});
    end = checked_add(end, view.bytes());
  }
  return catalog;
}

bool has_weights(Entry folder) {
  // An index comes with the other small files, before the weights that it lists.
  std::erase_if(folder.files,
                [](const std::string& name) { return name.ends_with(".index.json"); });
  const auto is_part = [](const std::string& name) {
    return name.find("-of-") != std::string::npos;
  };
  return !find_weight_sets(folder).empty() || folder.has_file(kUnfinishedMarker) ||
         std::ranges::any_of(folder.files, is_part);
}

}  // namespace

std::optional<std::string> config_without_weights(Storage& storage, const std::string& path) {
  const Entry entry = storage.look(path);
  if (entry.kind == Entry::Kind::file) {
    const bool is_config = path.ends_with("config.json") || path.ends_with("params.json");
    return is_config ? std::optional(path) : std::nullopt;
  }
  for (const char* name : {"config.json", "params.json"}) {
    if (entry.has_file(name) && !has_weights(entry)) return path_join(path, name);
  }
  return std::nullopt;
}

Checkpoint imagine_checkpoint(Storage& storage, const std::string& config_path,
                              const OpenSettings& settings) {
  Checkpoint checkpoint{.format = "config", .folder = folder_of(config_path)};
  const ModelConfig& config = checkpoint.config =
      ModelConfig(config_path, storage.read_text(config_path));
  if (config.is_quantized() || !settings.overlays.empty()) {
    throw refusal(printable(config_path), ": a config does not give the tensors of ",
                  config.is_quantized() ? "a quantised model" : "an overlay",
                  "; plan from the weight files");
  }
  auto architecture = choose_architecture(storage, config, settings.model);
  if (!architecture) {
    throw refusal("without weights, a plan needs the model's shapes: ",
                  no_architecture_advice(checkpoint));
  }
  checkpoint.model = build_model(std::move(*architecture), config,
                                 [](const std::string&) { return std::nullopt; });
  const auto declared = config.dtype();
  checkpoint.dtype = declared ? declared->dtype : DType::float32;
  checkpoint.dtype_source = declared ? cat(declared->key, " in ", printable(name_of(config_path)))
                                     : "assumed, as the config names none";

  Catalog catalog = promised_catalog(*checkpoint.model, *checkpoint.dtype);
  checkpoint.files = catalog.files;
  bind_tensors(std::move(catalog), checkpoint);
  const bool is_metas = config_path.ends_with("params.json") &&
                        checkpoint.model->architecture.layouts.contains("meta");
  relayout(checkpoint, is_metas && settings.layout == "native" ? "meta" : settings.layout);
  return checkpoint;
}

}  // namespace tpload
