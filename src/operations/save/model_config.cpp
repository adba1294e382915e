#include "operations/save/model_config.h"

#include "core/errors.h"
#include "operations/save/llama_settings.h"

namespace tpload {
namespace {

constexpr const char* kHfConfig = "config.json";
constexpr const char* kMetaParams = "params.json";

/// It names a file of the source, which a converted folder does not have.
constexpr const char* kChosenWeights = "transformers_weights";

std::string config_text(const Json& json) { return dump_json(json) + '\n'; }

/// The other kind of config, if one lies beside the weights and describes a model of their size.
std::optional<ModelConfig> fitting_sibling(Storage& storage, const Checkpoint& checkpoint,
                                           const char* name) {
  if (!storage.look(checkpoint.folder).has_file(name)) return std::nullopt;
  const std::string path = path_join(checkpoint.folder, name);
  const ModelConfig sibling(path, storage.read_text(path));
  const auto agrees = [&](std::initializer_list<std::string_view> keys, const Json& fallback = {}) {
    return setting(sibling, keys, fallback) == setting(checkpoint.config, keys, fallback);
  };
  const Json vocabulary = setting(checkpoint.config, {"vocab_size"}, -1);
  const bool fits =
      config_file_name(sibling) == name && agrees({"hidden_size", "dim"}) &&
      agrees({"num_hidden_layers", "n_layers"}) && agrees({"num_attention_heads", "n_heads"}) &&
      agrees({"rms_norm_eps", "norm_eps"}, 1e-6) &&
      agrees({"rope_parameters.rope_theta", "rope_theta"}, 1e4) &&
      (vocabulary == -1 || sibling.find("vocab_size") == -1 || agrees({"vocab_size"}));
  return fits ? std::optional(sibling) : std::nullopt;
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

std::string portable_config(const ModelConfig& config) {
  if (config.find(kChosenWeights).is_null()) return config.text();
  Json json(parse_json(config.text()));
  json.erase(kChosenWeights);
  return config_text(json);
}

std::string hugging_face_config(Storage& storage, const Checkpoint& checkpoint,
                                std::optional<DType> dtype, bool head_is_embedding,
                                std::vector<std::string>& warnings) {
  const std::string kind = config_file_name(checkpoint.config);
  if (kind.empty()) return "";
  if (kind == kHfConfig) {
    const auto declared = checkpoint.config.dtype();
    const bool is_cast = dtype != checkpoint.dtype || checkpoint.dtypes_settled;
    const bool dtype_stands = !dtype || (declared ? declared->dtype == dtype : !is_cast);
    if (dtype_stands) return portable_config(checkpoint.config);
  }
  Json config;
  if (kind == kHfConfig) {
    config = Json(parse_json(checkpoint.config.text()));
  } else if (const auto sibling = fitting_sibling(storage, checkpoint, kHfConfig)) {
    config = Json(parse_json(sibling->text()));
    if (!head_is_embedding && sibling->find("tie_word_embeddings") == true)
      config["tie_word_embeddings"] = false;
  } else if (const auto sizes = llama_sizes(checkpoint)) {
    config = config_from_params(checkpoint.config, *sizes);
    if (config.contains("rope_scaling")) {
      warnings.emplace_back(
          "params.json does not say by how much the rotary frequencies are scaled; "
          "config.json has Llama 3.1's factor of 8, and Llama 3.2 1B and 3B need 32");
    }
  } else {
    throw refusal(printable(checkpoint.config.path()), ": only that of a plain Llama or Mistral ",
                  "can be turned into a config.json; put the model's own beside it");
  }
  if (dtype) set_dtype(config, *dtype);
  config.erase(kChosenWeights);
  return config_text(config);
}

std::string meta_params(Storage& storage, const Checkpoint& checkpoint,
                        std::vector<std::string>& warnings) {
  const ModelConfig& config = checkpoint.config;
  if (!checkpoint.model) throw refusal("--to meta: ", no_architecture_advice(checkpoint));
  if (config_file_name(config) == kMetaParams) return config.text();
  if (const auto sibling = fitting_sibling(storage, checkpoint, kMetaParams))
    return sibling->text();
  const auto sizes = llama_sizes(checkpoint);
  if (!sizes) {
    throw refusal("--to meta: params.json describes only a Llama or a Mistral without biases or ",
                  "quantisation, and this ", in_quotes(config.model_type()),
                  " model is none; use --to ranks or --to hf");
  }
  Json params = params_from_config(config, *sizes);
  const auto warn = [&](const char* what) {
    warnings.emplace_back(
        cat("params.json cannot express this model's ", what,
            ", so Meta's code would compute something else; config.json is kept beside it"));
  };
  if (!add_rope_scaling(params, config)) warn("rotary scaling");
  if (setting(config, {"hidden_act"}, "silu") != "silu") warn("activation");
  return config_text(params);
}

}  // namespace tpload
