#include <filesystem>

#include "../unit/core/bulk_json_oracle.h"
#include "core/byte_size.h"
#include "formats/hugging_face/weight_index.h"
#include "formats/saved/manifest.h"
#include "fuzzing.h"
#include "model/expression.h"
#include "model/model.h"
#include "placement/device_map.h"

namespace tpload {
namespace {

std::optional<int64_t> stored_rows(const std::string& tensor) {
  return tensor.size() % 2 == 0 ? std::optional(32) : std::nullopt;
}

void read_as_index(const std::string& text) {
  require(bulk_json_agrees(text), "both libraries take the same texts for JSON objects");
  for (const std::string& file : parse_weight_index(text).files) {
    const std::string path = (std::filesystem::path("/folder") / file).lexically_normal();
    require(path.starts_with("/folder/"), "an index's files lie in its folder");
  }
}

void read_as_config(const std::string& text) {
  const ModelConfig config("config.json", text);
  config.dtype();
  config.is_quantized();
  if (auto found = find_architecture(config.model_type())) {
    build_model(std::move(*found), config, stored_rows);
  }
}

void read_as_architecture(const std::string& text) {
  static const ModelConfig config("config.json", R"({
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 32,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts": 2,
    "n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": 8, "max_position_embeddings": 8})");
  build_model(parse_architecture("fuzzed", text), config, stored_rows);
}

void read_as_expression(const std::string& text) {
  static const SortedJson values = parse_json(R"([null, 3, -1e300, "text", [1, "a"], {"a": {}}])");
  const auto value_of = [](const std::string& name) { return values[name.size() % values.size()]; };
  evaluate(text, {value_of, value_of});
}

void read_as_device_map(const std::string& text) {
  LocalStorage storage;
  read_map_request(storage, '{' + text, {}, 0).stages_named();  // Anything else would name a file.
}

}  // namespace

/// The first byte says which kind of text follows.
void fuzz(std::string_view input) {
  if (input.empty()) return;
  const std::string text(input.substr(1));
  if (input[0] == 'i') read_as_index(text);
  if (input[0] == 'm') format_manifest(parse_manifest(text));
  if (input[0] == 'c') read_as_config(text);
  if (input[0] == 'a') read_as_architecture(text);
  if (input[0] == 'e') read_as_expression(text);
  if (input[0] == '{') read_as_device_map(text);
  if (input[0] == 's') require(parse_byte_size(text) >= 0, "a size is not negative");
}

}  // namespace tpload
