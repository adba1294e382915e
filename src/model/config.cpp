#include "model/config.h"

#include <array>

#include "core/errors.h"
#include "core/json.h"
#include "model/names.h"

namespace tpload {
namespace {

/// Its address tells it from a null in the file.
const SortedJson absent_value;

// Mamba's configs hold Infinity, which the JSON library neither reads nor writes. Digits are valid
// after a minus and inside a string too, so the words are swapped for them wherever they stand.
constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kStandIns{
    {{"Infinity", "9071846352718463501"}, {"NaN", "9071846352718463502"}}};

std::string with_all_replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result += text;
}

}  // namespace

ModelConfig::ModelConfig() : json_(std::make_shared<SortedJson>()) {}

ModelConfig::ModelConfig(std::string path, std::string text)
    : path_(std::move(path)), text_(std::move(text)) {
  within(printable(path_), [&] {
    json_ = std::make_shared<SortedJson>(parse_json(text_));
    if (!json_->is_object()) throw failure("is not a JSON object; restore the model's own file");
  });
}

const SortedJson& ModelConfig::find(std::string_view key) const {
  const SortedJson* value = json_.get();
  for (const std::string& component : split_text(key, '.')) {
    const auto found = value->find(component);
    if (found == value->end()) return absent_value;
    value = &*found;
  }
  return *value;
}

bool ModelConfig::has(std::string_view key) const { return &find(key) != &absent_value; }

std::string ModelConfig::model_type() const {
  if (find("model_type").is_string()) return find("model_type");
  if (!has("dim") || !has("n_heads")) return "";
  return has("n_routed_experts") && has("kv_lora_rank") ? "deepseek_v3" : "llama";
}

std::optional<ModelConfig::DeclaredDType> ModelConfig::dtype() const {
  for (const char* section : {"", "text_config", "llm_config", "language_config"}) {
    for (const char* name : {"dtype", "torch_dtype"}) {
      const std::string key = dotted(section, name);
      const SortedJson& value = find(key);
      const auto named =
          value.is_string() ? dtype_from_name(value.get<std::string>()) : std::nullopt;
      if (named && is_castable(*named)) return DeclaredDType{*named, key};
    }
  }
  return std::nullopt;
}

bool ModelConfig::is_quantized() const {
  return !quantizer_files.empty() || find("quantization_config").is_object() ||
         find("text_config.quantization_config").is_object();
}

Json ModelConfig::editable() const {
  std::string converted;
  std::string text(plain_json(text_, false, converted));
  for (const auto& [word, digits] : kStandIns) text = with_all_replaced(text, word, digits);
  return parse_json(text);
}

ModelConfig ModelConfig::edited(const Json& json) const {
  ModelConfig config(path_, config_text(json));
  config.quantizer_files = quantizer_files;
  return config;
}

std::string config_text(const Json& json) {
  std::string text = dump_json(json) + '\n';
  for (const auto& [word, digits] : kStandIns) text = with_all_replaced(text, digits, word);
  return text;
}

}  // namespace tpload
