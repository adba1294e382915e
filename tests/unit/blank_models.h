#pragma once

#include <map>

#include "core/box.h"
#include "core/dtype.h"
#include "scratch_folder.h"

// The models of tests/e2e/support with zeros for weights, for checks that need only the headers.

namespace tpload {

struct BlankTensor {
  Dims shape;
  DType dtype = DType::bfloat16;

  int64_t bytes() const { return shape.product() * width(dtype); }
};

struct BlankModel {
  std::map<std::string, BlankTensor> tensors;
  std::string config;  ///< The members of config.json, without braces; empty for no such file.

  int64_t bytes() const {
    int64_t total = 0;
    for (const auto& entry : tensors) total += entry.second.bytes();
    return total;
  }
};

/// A Hugging Face folder.
class BlankCheckpoint : public ScratchFolder {
 public:
  explicit BlankCheckpoint(const BlankModel& model) {
    std::string entries;
    int64_t end = 0;
    for (const auto& [name, tensor] : model.tensors) {
      entries += cat(entries.empty() ? "" : ", ", '"', name, R"(": {"dtype": ")",
                     info(tensor.dtype).safetensors_name, R"(", "shape": )", tensor.shape,
                     R"(, "data_offsets": )", Dims{end, end + tensor.bytes()}, '}');
      end += tensor.bytes();
    }
    write("model.safetensors", safetensors_of(cat('{', entries, '}'), std::string(end, '\0')));
    if (!model.config.empty()) write("config.json", cat('{', model.config, '}'));
  }
};

/// The defaults split at tp 1, 2, 3, 4, 6 and 12.
struct BlankLlamaSizes {
  int64_t heads = 24;
  int64_t kv_heads = 12;
  int64_t head_dim = 4;
  int64_t ffn_multiple = 24;
  int layers = 2;
  bool tied = false;
  DType dtype = DType::bfloat16;
};

inline BlankModel blank_llama(const BlankLlamaSizes& sizes = {}) {
  constexpr int64_t kVocabulary = 50;
  const int64_t hidden = sizes.heads * sizes.head_dim;
  const int64_t kv_rows = sizes.kv_heads * sizes.head_dim;
  const int64_t ffn = ceil_div(8 * hidden / 3, sizes.ffn_multiple) * sizes.ffn_multiple;
  BlankModel model;
  model.config =
      cat(R"("model_type": "llama", "architectures": ["LlamaForCausalLM"])", R"(, "hidden_size": )",
          hidden, R"(, "num_attention_heads": )", sizes.heads, R"(, "num_key_value_heads": )",
          sizes.kv_heads, R"(, "intermediate_size": )", ffn, R"(, "num_hidden_layers": )",
          sizes.layers, R"(, "vocab_size": )", kVocabulary, R"(, "tie_word_embeddings": )",
          sizes.tied ? "true" : "false", R"(, "torch_dtype": ")", info(sizes.dtype).name, '"');
  const auto add = [&](const std::string& module, const Dims& shape) {
    model.tensors[module + ".weight"] = {shape, sizes.dtype};
  };
  add("model.embed_tokens", {kVocabulary, hidden});
  for (int number = 0; number < sizes.layers; ++number) {
    const std::string layer = cat("model.layers.", number, '.');
    add(layer + "input_layernorm", {hidden});
    add(layer + "self_attn.q_proj", {hidden, hidden});
    add(layer + "self_attn.k_proj", {kv_rows, hidden});
    add(layer + "self_attn.v_proj", {kv_rows, hidden});
    add(layer + "self_attn.o_proj", {hidden, hidden});
    add(layer + "post_attention_layernorm", {hidden});
    add(layer + "mlp.gate_proj", {ffn, hidden});
    add(layer + "mlp.up_proj", {ffn, hidden});
    add(layer + "mlp.down_proj", {hidden, ffn});
  }
  add("model.norm", {hidden});
  if (!sizes.tied) add("lm_head", {kVocabulary, hidden});
  return model;
}

inline BlankModel blank_gpt2() {
  constexpr int64_t kHidden = 48;
  BlankModel model{{{"transformer.wte.weight", {{101, kHidden}, DType::float32}},
                    {"transformer.wpe.weight", {{16, kHidden}, DType::float32}}},
                   R"("model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 48,
                      "n_head": 12, "n_layer": 2, "n_positions": 16, "vocab_size": 101)"};
  const auto add = [&](const std::string& module, const Dims& shape) {
    const Dims outputs{shape[shape.size() - 1]};
    model.tensors[cat("transformer.", module, ".weight")] = {shape, DType::float32};
    model.tensors[cat("transformer.", module, ".bias")] = {outputs, DType::float32};
  };
  add("ln_f", {kHidden});
  for (const std::string layer : {"h.0.", "h.1."}) {
    add(layer + "ln_1", {kHidden});
    add(layer + "attn.c_attn", {kHidden, 3 * kHidden});
    add(layer + "attn.c_proj", {kHidden, kHidden});
    add(layer + "ln_2", {kHidden});
    add(layer + "mlp.c_fc", {kHidden, 4 * kHidden});
    add(layer + "mlp.c_proj", {4 * kHidden, kHidden});
  }
  return model;
}

}  // namespace tpload
