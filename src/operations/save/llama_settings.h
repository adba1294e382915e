#pragma once

#include "checkpoint/checkpoint.h"
#include "core/json.h"

// Translates a Llama's or a Mistral's settings between config.json and Meta's params.json.

namespace tpload {

/// The value of the first key that is set.
Json setting(const ModelConfig& config, std::initializer_list<std::string_view> keys,
             const Json& fallback = {});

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
std::optional<LlamaSizes> llama_sizes(const Checkpoint& checkpoint);

Json config_from_params(const ModelConfig& params, const LlamaSizes& sizes);

/// Without the rotary scaling.
Json params_from_config(const ModelConfig& config, const LlamaSizes& sizes);

/// Returns false if params.json has no way to say it.
bool add_rope_scaling(Json& params, const ModelConfig& config);

}  // namespace tpload
