#include <cmath>

#include "checkpoint/schemes.h"
#include "checkpoint/translation.h"
#include "formats/peft/lora_config.h"
#include "fuzzing.h"

namespace tpload {
namespace {

constexpr std::array kModules{"model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts.3.w1",
                              "lm_head", ""};

void read_as_adapter_config(const std::string& text) {
  const LoraConfig config(text);
  for (const std::string module : kModules) {
    require(config.rank_of(module) >= 1, "a rank is at least 1");
    require(std::isfinite(config.scale_of(module)), "a scale is finite");
    config.saves(module + ".weight");
  }
}

void read_as_schemes(ModelConfig config, const char* file, const std::string& text) {
  if (!text.empty()) config.quantizer_files[file] = text;
  const Schemes schemes(config);
  for (const std::string module : kModules) {
    for (const bool is_quantized : {false, true}) {
      const Scheme& scheme = schemes.of(module, is_quantized);
      require(scheme.bits > 0 && scheme.scale_outputs > 0 && scheme.scale_inputs >= 0,
              "a scheme's sizes can be divided by");
    }
  }
}

void translate_by(std::string_view table, const ModelConfig& source, const std::string& other) {
  const ModelConfig sibling = other.empty() ? ModelConfig() : ModelConfig("other.json", other);
  const std::string written = dump_json(translate(table, source, sibling, std::nullopt).written);
  require(SortedJson::accept(written), "a translation is JSON");
}

}  // namespace

/// The first byte says which settings follow. After a zero byte comes the file beside them.
void fuzz(std::string_view input) {
  if (input.empty()) return;
  const char kind = input.front();
  input.remove_prefix(1);
  const std::string text = take_part(input);
  if (kind == 'l') return read_as_adapter_config(text);
  const ModelConfig config("config.json", text);
  const std::string other(input);
  if (kind == 'g') read_as_schemes(config, "quantize_config.json", other);
  if (kind == 'o') read_as_schemes(config, "hf_quant_config.json", other);
  if (kind == 'h') translate_by("hf_to_meta", config, other);
  if (kind == 'p') translate_by("meta_to_hf", config, other);
  if (kind == 'm') translate_by("megatron_to_hf", config, other);
}

}  // namespace tpload
