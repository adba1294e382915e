#include "checkpoint/model_config.h"

#include "checkpoint/megatron_settings.h"
#include "checkpoint/translation.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr const char* kHfConfig = "config.json";
constexpr const char* kMetaParams = "params.json";

/// It names a file of the source, which a converted folder does not have.
constexpr const char* kChosenWeights = "transformers_weights";

Json portable_json(const ModelConfig& config) {
  Json json = config.editable();
  json.erase(kChosenWeights);
  json.erase(kUntranslatedArgs);
  return json;
}

/// A checkpoint's config in the terms of the other file of the pair.
struct Counterpart {
  Translation translation;
  std::optional<ModelConfig> sibling;  ///< That file, if it is there and describes the same model.
};

Counterpart counterpart(Storage& storage, const Checkpoint& checkpoint, std::string_view table,
                        const char* name, std::vector<std::string>& warnings) {
  const std::string path = path_join(checkpoint.folder, name);
  const bool is_there = storage.look(checkpoint.folder).has_file(name);
  const ModelConfig sibling = is_there ? ModelConfig(path, storage.read_text(path)) : ModelConfig();
  Counterpart result{translate(table, checkpoint.config, sibling, checkpoint.model)};
  const std::vector<std::string>& disputed = result.translation.disputed;
  if (is_there && disputed.empty()) result.sibling = sibling;
  if (is_there && !disputed.empty()) {
    warnings.push_back(cat(printable(path), " is not used, since it contradicts ",
                           name_of(checkpoint.config.path()), " in ", listed_settings(disputed)));
  }
  return result;
}

Json config_for_params(Storage& storage, const Checkpoint& checkpoint, bool head_is_embedding,
                       std::vector<std::string>& warnings) {
  const auto [translation, sibling] =
      counterpart(storage, checkpoint, "meta_to_hf", kHfConfig, warnings);
  if (sibling) {
    if (!translation.lost.empty())
      warnings.push_back(unconfirmed_settings_warning(kMetaParams, translation.lost));
    Json config = sibling->editable();
    const bool tied = head_is_embedding || checkpoint.config.find("tied_embeddings") == true;
    if (!tied && sibling->find(kTieKey) == true) config[kTieKey] = false;
    return config;
  }
  const std::string path = printable(checkpoint.config.path());
  if (!translation.lost.empty()) throw untranslatable(path, translation.lost);
  if (!translation.applies) {
    throw refusal(path, ": only that of a plain Llama or Mistral ",
                  "can be turned into a config.json; put the model's own beside it");
  }
  std::ranges::copy(translation.warnings, std::back_inserter(warnings));
  return translation.written;
}

/// Sets the keys that transformers would read, or adds one.
void set_dtype(Json& config, DType dtype) {
  bool is_set = false;
  const auto set_within = [&](Json& section) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (!section.is_object() || !section.contains(key) || !section[key].is_string()) continue;
      section[key] = info(dtype).name;
      is_set = true;
    }
  };
  set_within(config);
  for (const auto& item : config.items()) {
    if (item.key().ends_with("_config") && item.key() != "quantization_config")
      set_within(item.value());
  }
  if (!is_set) config["dtype"] = config["torch_dtype"] = info(dtype).name;
}

}  // namespace

std::string config_file_name(const ModelConfig& config) {
  if (config.text().empty()) return "";
  const bool is_params = config.find("model_type").is_null() && config.find("dim").is_number();
  return is_params || name_of(config.path()) == kMetaParams ? kMetaParams : kHfConfig;
}

void declare_untied(ModelConfig& config) {
  if (config_file_name(config) != "config.json" || config.find(kTieKey) == false) return;
  // In T5 and its kin, the key also says whether the decoder's output is scaled. transformers
  // keeps a head that differs from the embedding without it.
  if (config.find("is_encoder_decoder") == true) return;
  Json json = config.editable();
  json[kTieKey] = false;
  if (!config.find(cat("text_config.", kTieKey)).is_null()) json["text_config"][kTieKey] = false;
  config = config.edited(json);
}

std::string portable_config(const ModelConfig& config) {
  if (config.find(kChosenWeights).is_null() && !config.has(kUntranslatedArgs)) return config.text();
  return config_text(portable_json(config));
}

std::string hugging_face_config(Storage& storage, const Checkpoint& checkpoint,
                                std::optional<DType> dtype, bool head_is_embedding,
                                std::vector<std::string>& warnings) {
  const std::string kind = config_file_name(checkpoint.config);
  if (kind.empty()) return "";
  require_usual_weights(checkpoint);
  require_translated_args(checkpoint.config);
  if (kind == kHfConfig) {
    const auto declared = checkpoint.config.dtype();
    const bool is_cast = dtype != checkpoint.dtype || checkpoint.dtypes_settled;
    const bool dtype_stands = !dtype || (declared ? declared->dtype == dtype : !is_cast);
    if (dtype_stands) return portable_config(checkpoint.config);
  }
  Json config = kind == kHfConfig
                    ? portable_json(checkpoint.config)
                    : config_for_params(storage, checkpoint, head_is_embedding, warnings);
  if (dtype) set_dtype(config, *dtype);
  config.erase(kChosenWeights);
  return config_text(config);
}

std::string meta_params(Storage& storage, const Checkpoint& checkpoint,
                        std::vector<std::string>& warnings) {
  const ModelConfig& config = checkpoint.config;
  require_usual_weights(checkpoint);
  require_translated_args(config);
  if (!checkpoint.model) throw refusal("--to meta: ", no_architecture_advice(checkpoint));
  if (config_file_name(config) == kMetaParams) return config.text();
  const auto [translation, sibling] =
      counterpart(storage, checkpoint, "hf_to_meta", kMetaParams, warnings);
  if (!translation.applies) {
    if (sibling) return sibling->text();
    throw refusal("--to meta: params.json describes only a Llama or a Mistral without biases or ",
                  "quantisation, and this ", in_quotes(config.model_type()),
                  " model is none; use --to ranks or --to hf");
  }
  if (!translation.lost.empty()) {
    warnings.push_back(
        cat("params.json cannot express this model's ", listed_settings(translation.lost),
            ", so Meta's code would compute something else; config.json is kept beside it"));
  }
  if (sibling) return sibling->text();
  std::ranges::copy(translation.warnings, std::back_inserter(warnings));
  return config_text(translation.written);
}

}  // namespace tpload
