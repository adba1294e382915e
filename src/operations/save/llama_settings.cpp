#include "operations/save/llama_settings.h"

#include <numeric>

namespace tpload {
namespace {

/// What `use_scaled_rope` stands for in Meta's code.
Json meta_rope_scaling() {
  return {{"rope_type", "llama3"},
          {"factor", 8.0},
          {"low_freq_factor", 1.0},
          {"high_freq_factor", 4.0},
          {"original_max_position_embeddings", 8192}};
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

}  // namespace

Json setting(const ModelConfig& config, std::initializer_list<std::string_view> keys,
             const Json& fallback) {
  for (const std::string_view key : keys) {
    if (!config.find(key).is_null()) return Json(config.find(key));
  }
  return fallback;
}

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

}  // namespace tpload
