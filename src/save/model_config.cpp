#include "save/model_config.h"

#include <numeric>

#include "core/errors.h"
#include "core/json.h"

namespace tpload {
namespace {

constexpr const char* kHfConfig = "config.json";
constexpr const char* kMetaParams = "params.json";

/// It names a file of the source, which a converted folder does not have.
constexpr const char* kChosenWeights = "transformers_weights";

/// The value of the first key that is set.
Json setting(const ModelConfig& config, std::initializer_list<std::string_view> keys,
             const Json& fallback = {}) {
  for (const std::string_view key : keys) {
    if (!config.find(key).is_null()) return Json(config.find(key));
  }
  return fallback;
}

std::string config_text(const Json& json) { return dump_json(json) + '\n'; }

/// Those of a Llama or a Mistral, as its weights have them.
struct LlamaSizes {
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn = 0;
  int64_t vocabulary = 0;
};

/// Empty for any other model, and for one with biases or quantised weights.
std::optional<LlamaSizes> llama_sizes(const Checkpoint& checkpoint) {
  const std::string type = checkpoint.config.model_type();
  if (!checkpoint.model || (type != "llama" && type != "mistral") ||
      checkpoint.config.is_quantized())
    return std::nullopt;
  LlamaSizes sizes;
  const Json heads = setting(checkpoint.config, {"num_attention_heads", "n_heads"}, 32);
  sizes.heads = heads.is_number() ? heads.get<int64_t>() : 0;
  int64_t kv_rows = 0;
  for (const ModelTensor& tensor : checkpoint.model->tensors) {
    if (!tensor.expected || tensor.computed) continue;
    if (tensor.name.ends_with(".bias") || sizes.heads <= 0) return std::nullopt;
    if (tensor.shape.size() != 2) continue;
    if (tensor.name == "model.embed_tokens.weight") {
      sizes.vocabulary = tensor.shape[0];
      sizes.hidden = tensor.shape[1];
    }
    if (tensor.name.ends_with(".q_proj.weight")) sizes.head_dim = tensor.shape[0] / sizes.heads;
    if (tensor.name.ends_with(".k_proj.weight")) kv_rows = tensor.shape[0];
    if (tensor.name.ends_with(".mlp.up_proj.weight")) {
      sizes.ffn = tensor.shape[0];
      ++sizes.layers;
    }
  }
  if (sizes.hidden == 0 || sizes.head_dim == 0 || sizes.ffn == 0) return std::nullopt;
  sizes.kv_heads = kv_rows / sizes.head_dim;
  return sizes;
}

/// The other kind of config, if one lies beside the weights and describes a model of their size.
std::optional<ModelConfig> fitting_sibling(Source& source, const char* name) {
  const Checkpoint& checkpoint = source.checkpoint();
  if (!source.storage().look(checkpoint.folder).has_file(name)) return std::nullopt;
  const std::string path = path_join(checkpoint.folder, name);
  const ModelConfig sibling(path, source.storage().read_text(path));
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

/// What `use_scaled_rope` stands for in Meta's code.
Json meta_rope_scaling() {
  return {{"rope_type", "llama3"},
          {"factor", 8.0},
          {"low_freq_factor", 1.0},
          {"high_freq_factor", 4.0},
          {"original_max_position_embeddings", 8192}};
}

Json config_from_params(const ModelConfig& params, const LlamaSizes& sizes) {
  const bool mistral = !params.find("hidden_dim").is_null();
  const bool scaled = params.find("use_scaled_rope") == true;
  const bool llama3 = sizes.vocabulary == 128256;
  const int64_t positions = scaled ? 131072 : mistral ? 32768 : llama3 ? 8192 : 4096;
  Json config = {
      {"architectures", Json::array({mistral ? "MistralForCausalLM" : "LlamaForCausalLM"})},
      {"model_type", mistral ? "mistral" : "llama"},
      {"hidden_size", sizes.hidden},
      {"intermediate_size", sizes.ffn},
      {"num_hidden_layers", sizes.layers},
      {"num_attention_heads", sizes.heads},
      {"num_key_value_heads", sizes.kv_heads},
      {"head_dim", sizes.head_dim},
      {"vocab_size", sizes.vocabulary},
      {"hidden_act", "silu"},
      {"rms_norm_eps", setting(params, {"norm_eps"}, 1e-5)},
      {"rope_theta", setting(params, {"rope_theta"}, 1e4)},
      {"max_position_embeddings",
       setting(params, {"max_position_embeddings", "max_seq_len"}, positions)},
      {"bos_token_id", llama3 ? 128000 : 1},
      {"eos_token_id", llama3 ? 128001 : 2},
      {"tie_word_embeddings", false}};
  if (scaled) config["rope_scaling"] = meta_rope_scaling();
  if (mistral) config["sliding_window"] = setting(params, {"sliding_window"});
  return config;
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

/// Keys for which Meta's formula gives the stored size.
void add_ffn_keys(Json& params, const LlamaSizes& sizes) {
  constexpr int64_t kUsualMultiple = 256;
  const int64_t base = 8 * sizes.hidden / 3;
  params["multiple_of"] = std::gcd(sizes.ffn, kUsualMultiple);
  if (round_up(base, std::gcd(sizes.ffn, kUsualMultiple)) == sizes.ffn) return;
  // The half keeps the product clear of a whole number, since it is rounded down.
  params["ffn_dim_multiplier"] = (static_cast<double>(sizes.ffn) + 0.5) / static_cast<double>(base);
}

Json params_from_config(const ModelConfig& config, const LlamaSizes& sizes) {
  const bool mistral = config.model_type() == "mistral";
  Json params = {
      {"dim", sizes.hidden},
      {"n_layers", sizes.layers},
      {"n_heads", sizes.heads},
      {"n_kv_heads", sizes.kv_heads},
      {"vocab_size", sizes.vocabulary},
      {"norm_eps", setting(config, {"rms_norm_eps"}, 1e-6)},
      {"rope_theta", setting(config, {"rope_parameters.rope_theta", "rope_theta"}, 1e4)}};
  if (mistral || sizes.head_dim * sizes.heads != sizes.hidden) params["head_dim"] = sizes.head_dim;
  if (!mistral) {
    add_ffn_keys(params, sizes);
    return params;
  }
  params["hidden_dim"] = sizes.ffn;
  if (const Json window = setting(config, {"sliding_window"}); !window.is_null())
    params["sliding_window"] = window;
  return params;
}

/// Returns false if params.json has no way to say it.
bool add_rope_scaling(Json& params, const ModelConfig& config) {
  const Json scaling = setting(config, {"rope_scaling", "rope_parameters"}, Json::object());
  if (!scaling.is_object()) return false;
  const Json type = scaling.value("rope_type", scaling.value("type", Json("default")));
  if (type != "llama3") return type == "default";
  params["use_scaled_rope"] = true;
  const Json usual = meta_rope_scaling();
  for (const auto& item : usual.items()) {
    if (scaling.value(item.key(), item.value()) != item.value()) return false;
  }
  return true;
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

std::string hugging_face_config(Source& source, std::optional<DType> dtype,
                                bool head_is_embedding) {
  const Checkpoint& checkpoint = source.checkpoint();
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
  } else if (const auto sibling = fitting_sibling(source, kHfConfig)) {
    config = Json(parse_json(sibling->text()));
    if (!head_is_embedding && sibling->find("tie_word_embeddings") == true)
      config["tie_word_embeddings"] = false;
  } else if (const auto sizes = llama_sizes(checkpoint)) {
    config = config_from_params(checkpoint.config, *sizes);
    if (config.contains("rope_scaling")) {
      source.warn(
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

std::string meta_params(Source& source) {
  const Checkpoint& checkpoint = source.checkpoint();
  const ModelConfig& config = checkpoint.config;
  if (!checkpoint.model) throw refusal("--to meta: ", no_architecture_advice(checkpoint));
  if (config_file_name(config) == kMetaParams) return config.text();
  if (const auto sibling = fitting_sibling(source, kMetaParams)) return sibling->text();
  const auto sizes = llama_sizes(checkpoint);
  if (!sizes) {
    throw refusal("--to meta: params.json describes only a Llama or a Mistral without biases or ",
                  "quantisation, and this ", in_quotes(config.model_type()),
                  " model is none; use --to ranks or --to hf");
  }
  Json params = params_from_config(config, *sizes);
  const auto warn = [&](const char* what) {
    source.warn(
        cat("params.json cannot express this model's ", what,
            ", so Meta's code would compute something else; config.json is kept beside it"));
  };
  if (!add_rope_scaling(params, config)) warn("rotary scaling");
  if (setting(config, {"hidden_act"}, "silu") != "silu") warn("activation");
  return config_text(params);
}

}  // namespace tpload
