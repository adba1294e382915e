#include "operations/load/model_description.h"

#include "checkpoint/megatron_settings.h"
#include "checkpoint/model_config.h"
#include "core/address.h"
#include "core/json.h"
#include "formats/checkpoint_path.h"
#include "job/job_storage.h"
#include "pipeline/agreement.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

/// Empty if it is not there.
std::string side_file_text(Storage& storage, const std::string& folder, const char* name) {
  return storage.look(folder).has_file(name) ? storage.read_text(path_join(folder, name)) : "";
}

/// By name, the Python files of a model at an address whose config points to code of its own.
Json remote_code(Storage& storage, const std::string& folder, const std::string& config) {
  Json code = Json::object();
  if (!is_address(folder) || config.empty() || !parse_json(config).contains("auto_map"))
    return code;
  for (const std::string& name : storage.look(folder).files) {
    if (name.ends_with(".py")) code[name] = storage.read_text(path_join(folder, name));
  }
  return code;
}

}  // namespace

std::string describe_model(Job& job, const std::string& path, const Options& options) {
  require_same_call(job, "from_pretrained");
  JobStorage storage(job, resolve_checkpoint_path(path));
  const std::string pinned = storage.pin(storage.path());
  std::string folder = pinned;
  std::string config;
  std::optional<DType> dtype;
  std::vector<std::string> warnings;
  // Most folders say it all in one file, which spares reading the headers twice.
  if (!storage.look(folder).has_file("params.json"))
    config = side_file_text(storage, folder, "config.json");
  if (!config.empty()) {
    const ModelConfig parsed(path_join(folder, "config.json"), config);
    require_translated_args(parsed);
    const auto declared = parsed.dtype();
    if (declared && config_file_name(parsed) == "config.json") dtype = declared->dtype;
  }
  // An adapter can untie the embeddings, which changes the config.
  if (const bool adapts = !options.adapters.empty(); adapts || !dtype) {
    const Checkpoint checkpoint = open_checkpoint(
        storage, pinned, adapts ? open_settings(options) : OpenSettings{options.model});
    folder = checkpoint.folder;
    dtype = checkpoint.dtype;
    config = hugging_face_config(storage, checkpoint, std::nullopt, true, warnings);
  }
  return dump_json(
      {{"path", pinned},
       {"folder", folder},
       {"has_adapter", storage.look(pinned).has_file("adapter_config.json")},
       {"code", remote_code(storage, folder, config)},
       {"config", config},
       {"generation_config", side_file_text(storage, folder, "generation_config.json")},
       {"dtype", dtype ? Json(info(*dtype).name) : Json()},
       {"warnings", warnings},
       {"rank", job.rank()},
       {"ranks", job.size()}});
}

}  // namespace tpload
