#include "formats/megatron/megatron_args.h"

#include "core/json.h"

namespace tpload {
namespace {

/// Megatron's command-line arguments. Each release has its own, so any may be absent or None.
class MegatronArgs {
 public:
  explicit MegatronArgs(const PyValue* args) : args_(args) {}

  const PyValue* find(std::string_view key) const {
    const PyValue* value = args_ == nullptr ? nullptr : args_->find(key);
    return value == nullptr || value->kind == PyValue::Kind::none ? nullptr : value;
  }

  int64_t count(std::string_view key, int64_t otherwise = 0) const {
    const PyValue* value = find(key);
    if (value == nullptr) return otherwise;
    return within(cat("args.", key), [&] { return value->count(); });
  }

  bool flag(std::string_view key, bool otherwise = false) const {
    const PyValue* value = find(key);
    return value == nullptr ? otherwise
                            : value->kind != PyValue::Kind::integer || value->number != 0;
  }

  double real(std::string_view key, double otherwise) const {
    const PyValue* value = find(key);
    return value == nullptr ? otherwise : value->real().value_or(otherwise);
  }

  std::string_view text(std::string_view key) const {
    const PyValue* value = find(key);
    return value == nullptr ? "" : value->text;
  }

 private:
  const PyValue* args_;
};

/// Only the tokenizer knows the true size. Unless `vocab_size` surely is it, padding is kept.
int64_t megatron_vocabulary(const MegatronArgs& args) {
  const int64_t given = args.count("vocab_size");
  const int64_t padded = args.count("padded_vocab_size", given);
  const int64_t multiple = checked_multiply(args.count("make_vocab_size_divisible_by"),
                                            args.count("tensor_model_parallel_size", 1));
  const bool adds_tokens =
      args.flag("vocab_extra_ids") || args.text("tokenizer_type").starts_with("Null");
  const bool explains = multiple == 0 ? given <= padded : round_up(given, multiple) == padded;
  return given > 0 && explains && !adds_tokens ? given : padded;
}

bool has_megatron_biases(const MegatronArgs& args) {
  return args.flag("add_bias_linear", !args.flag("swiglu"));
}

/// "megatron" where no architecture of transformers computes the same with these weights.
std::string_view megatron_model_type(const MegatronArgs& args) {
  constexpr std::string_view kOwnKind = "megatron";
  for (const char* key :
       {"apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved", "squared_relu",
        "apply_residual_connection_post_layernorm", "multi_latent_attention", "decoder_seq_length",
        "attention_output_gate", "moe_shared_expert_intermediate_size",
        "moe_mlp_glu_interleave_size", "hybrid_override_pattern"}) {
    if (args.flag(key)) return kOwnKind;
  }
  const std::string_view positions = args.text("position_embedding_type");
  const bool learned = (positions.empty() || positions == "learned_absolute") &&
                       !args.flag("use_rotary_position_embeddings");
  if (!args.flag("swiglu")) {
    const bool plain = learned && args.text("normalization") != "RMSNorm" &&
                       has_megatron_biases(args) && !args.flag("num_experts") &&
                       !args.flag("group_query_attention") &&
                       !args.text("tokenizer_type").starts_with("Bert");
    return plain ? "gpt2" : kOwnKind;
  }
  if (positions == "learned_absolute" || args.text("normalization") == "LayerNorm" ||
      args.real("rotary_percent", 1) != 1) {
    return kOwnKind;
  }
  if (args.flag("num_experts")) return args.flag("qk_layernorm") ? "qwen3_moe" : "mixtral";
  if (args.flag("qk_layernorm")) return "qwen3";
  return args.flag("add_qkv_bias") && !has_megatron_biases(args) ? "qwen2" : "llama";
}

void describe_gpt2(const MegatronArgs& args, Json& config) {
  config["n_layer"] = args.count("num_layers");
  config["n_embd"] = args.count("hidden_size");
  config["n_head"] = args.count("num_attention_heads");
  config["n_inner"] = args.count("ffn_hidden_size", 4 * args.count("hidden_size"));
  config["n_positions"] = args.count("max_position_embeddings");
  config["layer_norm_epsilon"] = args.real("norm_epsilon", args.real("layernorm_epsilon", 1e-5));
  const bool approximate = args.flag("openai_gelu") || args.flag("bias_gelu_fusion");
  config["activation_function"] = approximate ? "gelu_new" : "gelu";
}

void describe_experts(const MegatronArgs& args, Json& config) {
  const bool mixtral = config["model_type"] == "mixtral";
  config[mixtral ? "num_local_experts" : "num_experts"] = args.count("num_experts");
  config[mixtral ? "intermediate_size" : "moe_intermediate_size"] =
      args.count("moe_ffn_hidden_size", args.count("ffn_hidden_size"));
  config["num_experts_per_tok"] = args.count("moe_router_topk", 2);
  if (!mixtral) config["norm_topk_prob"] = !args.flag("moe_router_pre_softmax");
}

void describe_llama_family(const MegatronArgs& args, Json& config) {
  const int64_t heads = args.count("num_attention_heads");
  const int64_t hidden = args.count("hidden_size");
  config["num_hidden_layers"] = args.count("num_layers");
  config["hidden_size"] = hidden;
  config["intermediate_size"] = args.count("ffn_hidden_size");
  config["num_attention_heads"] = heads;
  // Without that flag, num_query_groups holds a default of 1 that nothing uses.
  config["num_key_value_heads"] =
      args.flag("group_query_attention", true) ? args.count("num_query_groups", heads) : heads;
  config["head_dim"] = args.count("kv_channels", hidden / std::max<int64_t>(heads, 1));
  if (args.flag("max_position_embeddings")) {
    config["max_position_embeddings"] = args.count("max_position_embeddings");
  }
  config["rms_norm_eps"] = args.real("norm_epsilon", args.real("layernorm_epsilon", 1e-5));
  config["rope_theta"] = args.real("rotary_base", 10000);
  if (args.flag("use_rope_scaling")) {
    // Megatron fixes all but the factor at Llama 3.1's values.
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", args.real("rope_scaling_factor", 8)},
                              {"low_freq_factor", 1.0},
                              {"high_freq_factor", 4.0},
                              {"original_max_position_embeddings", 8192}};
  }
  config["attention_bias"] = config["mlp_bias"] = has_megatron_biases(args);
  if (args.flag("num_experts")) describe_experts(args, config);
}

std::string megatron_config(const MegatronArgs& args) {
  Json config = {{"model_type", megatron_model_type(args)}};
  if (config["model_type"] == "gpt2") {
    describe_gpt2(args, config);
  } else {
    describe_llama_family(args, config);
  }
  config["vocab_size"] = megatron_vocabulary(args);
  config["tie_word_embeddings"] = !args.flag("untie_embeddings_and_output_weights");
  if (const auto dtype = dtype_from_name(args.text("params_dtype"))) {
    config["torch_dtype"] = info(*dtype).name;
  }
  return dump_json(config) + '\n';
}

}  // namespace

Error old_megatron_version() {
  return failure("has a checkpoint_version below 2.0, which orders Q, K and V otherwise; load and ",
                 "save it once with a newer Megatron");
}

MegatronRun read_megatron_run(const PyValue& saved) {
  const MegatronArgs top(&saved);
  if (top.real("checkpoint_version", 2) < 2) throw old_megatron_version();
  const MegatronArgs args(saved.find("args"));
  const PyValue* iteration = top.find("iteration");
  return {.iteration = iteration == nullptr ? 0 : iteration->number,
          .tp = args.count("tensor_model_parallel_size", args.count("model_parallel_size")),
          .stages = args.count("pipeline_model_parallel_size"),
          .expert_ranks = args.count("expert_model_parallel_size"),
          .expert_tp = args.count("expert_tensor_parallel_size"),
          .layers = args.count("num_layers"),
          .experts = args.count("num_experts"),
          .tied = !args.flag("untie_embeddings_and_output_weights", true),
          .versioned = top.find("checkpoint_version") != nullptr,
          .config = args.flag("hidden_size") ? megatron_config(args) : ""};
}

}  // namespace tpload
