#include "formats/peft/lora_config.h"

#include <cmath>
#include <limits>
#include <set>

#include "core/errors.h"
#include "core/json.h"
#include "core/python_regex.h"

namespace tpload {
namespace {

using LoraField = JsonField<Json>;

constexpr const char* kMergeWithPeft = "merge it with peft's merge_and_unload";

bool is_understood(std::string_view key) {
  static const std::set<std::string_view> keys{
      // Read below.
      "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
      "fan_in_fan_out", "lora_bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
      // They chose which tensors the file holds.
      "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias",
      // Labels, and settings for training.
      "auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version",
      "inference_mode", "lora_dropout", "runtime_config", "merge_weights",
      // Details of what another key turns on.
      "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
      "megatron_core", "qalora_group_size"};
  return keys.contains(key);
}

/// What a key of peft's turns on, which is harmless while it is off; empty for an unknown key.
std::string_view feature_of(std::string_view key) {
  static const std::map<std::string_view, std::string_view> features{
      {"alora_invocation_tokens", "aLoRA"},
      {"arrow_config", "Arrow routing"},
      {"enable_lora", "LoRA on parts of a fused weight"},
      {"kasa_config", "KaSA"},
      {"layer_replication", "repeated layers"},
      {"megatron_config", "Megatron's parallel layers"},
      {"monteclora_config", "MonteCLoRA"},
      {"target_parameters", "LoRA on bare parameters, such as stacked experts"},
      {"trainable_token_indices", "trainable tokens"},
      {"use_bdlora", "BD-LoRA"},
      {"use_dora", "DoRA"},
      {"use_qalora", "QA-LoRA"},
      {"velora_config", "VeLoRA"}};
  const auto found = features.find(key);
  return found == features.end() ? "" : found->second;
}

/// Other ways to start, such as PiSSA, take the adapter's first values out of the base.
void require_base_as_stored(const LoraField& start) {
  static const std::set<std::string> harmless{"gaussian", "eva", "orthogonal", "mica", "nora"};
  if (start.raw().is_boolean() || harmless.contains(start.text())) return;
  throw refusal("init_lora_weights ", in_quotes(start.text()), " may have changed the base ",
                "weights before training; convert it to a plain LoRA, or ", kMergeWithPeft);
}

double read_rank(const LoraField& field) {
  if (field.count() == 0) field.reject("a rank must be at least 1");
  return static_cast<double>(field.count());
}

double read_alpha(const LoraField& field) {
  if (!field.raw().is_number()) field.reject("expected a number");
  const double alpha = field.raw().get<double>();
  if (std::abs(alpha) > std::numeric_limits<float>::max()) field.reject("is too large for float32");
  return alpha;
}

}  // namespace

/// A number for each module: that of the first pattern which matches the last parts of its name.
class LoraConfig::ByModule {
 public:
  ByModule(const LoraField& config, const char* key, const char* patterns_key,
           double (*read)(const LoraField&))
      : usual_(read(config.at(key))) {
    const auto patterns = config.find(patterns_key);
    if (!patterns) return;
    for (const auto& [text, field] : patterns->members()) {
      Pattern& pattern = patterns_.emplace_back(Pattern{text, read(field)});
      // Tools list every module by name, which would take too long as regular expressions.
      if (text.find_first_of("\\^$*+?()[]{}|") == std::string::npos) continue;
      pattern.regex = python_regex("(.*\\.)?(" + text + ')');
      if (!pattern.regex) field.reject("is no pattern that tpload reads; list the modules by name");
    }
  }

  double of(const std::string& module) const {
    const auto found = std::ranges::find_if(
        patterns_, [&](const Pattern& pattern) { return pattern.matches(module); });
    return found == patterns_.end() ? usual_ : found->value;
  }

 private:
  struct Pattern {
    std::string text;
    double value = 0;
    std::optional<std::regex> regex;

    bool matches(const std::string& module) const {
      if (regex) return std::regex_match(module, *regex);
      const auto start = std::ssize(module) - std::ssize(text);
      return (start == 0 || (start > 0 && module[start - 1] == '.')) &&
             std::equal(text.begin(), text.end(), module.begin() + start,
                        [](char wanted, char found) { return wanted == '.' || wanted == found; });
    }
  };

  double usual_;
  std::vector<Pattern> patterns_;
};

LoraConfig::LoraConfig(const std::string& text) {
  const Json json = parse_ordered_json(text);
  const LoraField config(json);
  if (const std::string type = config.at("peft_type").text(); type != "LORA")
    throw refusal("peft_type ", in_quotes(type), " cannot be merged, only LORA; ", kMergeWithPeft);
  for (const auto& [key, field] : config.members()) {
    if (is_understood(key)) continue;
    const std::string_view feature = feature_of(key);
    // An empty object can stand for a feature with its defaults.
    const Json& value = field.raw();
    if (!value.is_null() && value != false && value != Json::array()) {
      throw refusal("key ", in_quotes(key), " turns on ",
                    feature.empty() ? "something unknown" : feature,
                    ", which tpload cannot merge; ", kMergeWithPeft);
    }
    if (feature.empty()) unknown_keys.push_back(key);
  }
  if (const auto start = config.find("init_lora_weights")) require_base_as_stored(*start);
  const auto is_on = [&](const char* key) {
    const auto field = config.find(key);
    return field && field->flag();
  };
  fan_in_fan_out = is_on("fan_in_fan_out");
  lora_bias = is_on("lora_bias");
  ensure_weight_tying = is_on("ensure_weight_tying");
  use_rslora_ = is_on("use_rslora");
  ranks_ = std::make_shared<ByModule>(config, "r", "rank_pattern", read_rank);
  alphas_ = std::make_shared<ByModule>(config, "lora_alpha", "alpha_pattern", read_alpha);
  if (const auto saved = config.find("modules_to_save")) modules_to_save_ = saved->texts();
}

int64_t LoraConfig::rank_of(const std::string& module) const {
  return static_cast<int64_t>(ranks_->of(module));
}

float LoraConfig::scale_of(const std::string& module) const {
  const double rank = ranks_->of(module);
  return static_cast<float>(alphas_->of(module) / (use_rslora_ ? std::sqrt(rank) : rank));
}

/// peft takes any module whose name ends like an entry, even within a word.
bool LoraConfig::saves(const std::string& tensor) const {
  return std::ranges::any_of(modules_to_save_, [&](const std::string& module) {
    return tensor.find(module + '.') != std::string::npos;
  });
}

}  // namespace tpload
