#include "checkpoint/schemes.h"

#include <deque>
#include <unordered_map>

#include "core/errors.h"
#include "core/json.h"
#include "core/python_regex.h"
#include "model/names.h"

namespace tpload {
namespace {

using Form = Scheme::Form;

constexpr const char* kGptqFile = "quantize_config.json";
constexpr const char* kModelOptFile = "hf_quant_config.json";

/// Null if there is none.
const Json& member(const Json& object, const char* key) {
  static const Json absent;
  return object.is_object() && object.contains(key) ? object[key] : absent;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

int64_t positive(const Json& value, std::string_view key) {
  if (value.is_number_integer() && value > 0 && value <= kMiB) return value;
  throw failure("quantization_config: ", key, " is ", in_quotes(value.dump()),
                ", and must be a positive whole number");
}

bool is_set(const Json& value) { return !value.is_null() && value != false && value != 0; }

/// In their own order, since the first of GPTQ's overrides counts. The config's settings win, but
/// for `desc_act`: holding every group is right either way.
Json merged_settings(const ModelConfig& config) {
  const auto parsed = [](const std::string& text) {
    parse_json(text);  // For its errors and limits.
    std::string converted;
    return Json::parse(plain_json(text, true, converted));
  };
  Json settings = Json::object();
  const auto add = [&](const Json& more) {
    if (!more.is_object()) return;
    for (const auto& [key, value] : more.items()) {
      if (member(settings, key.c_str()).is_null() || (key == "desc_act" && is_set(value)))
        settings[key] = value;
    }
  };
  if (config.is_quantized() && !config.text().empty()) {
    const Json whole = parsed(config.text());
    add(member(whole, "quantization_config"));
    add(member(member(whole, "text_config"), "quantization_config"));
  }
  for (const auto& file : config.quantizer_files) {
    add(within(file.first, [&] { return parsed(file.second); }));
    add({{"quant_method", file.first == kGptqFile ? "gptq" : "modelopt"}});
  }
  add(Json(member(settings, "quantization")));
  return settings;
}

void set_blocks(Scheme& scheme, const Json& size, std::string_view key) {
  if (!size.is_array() || size.size() != 2) return;
  scheme.scale_outputs = positive(size[0], key);
  scheme.scale_inputs = positive(size[1], key);
}

/// Other kernels' formats pack other axes.
Scheme gptq_or_awq(const Json& settings, Form form) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const std::string format = text_of(member(settings, key));
    const bool is_known = form == Form::awq
                              ? format == "gemm" || format == "GEMM"
                              : format.starts_with("gptq") || std::string_view(key) == "version";
    if (!format.empty() && !is_known) return {};
  }
  const Json& group = member(settings, "group_size");
  return {.form = form,
          .bits = positive(member(settings, "bits"), "bits"),
          .scale_inputs = group == -1 ? 0 : positive(group, "group_size"),
          .ordered = !is_set(member(settings, "desc_act")),
          .has_zero_points = true};
}

Scheme compressed_tensors(const Json& group, const Json& settings) {
  const Json& weights = member(group, "weights");
  if (!weights.is_object()) return {Form::exempt};
  const Json& own_format = member(group, "format");
  const std::string format =
      text_of(own_format.is_null() ? member(settings, "format") : own_format);
  static const std::map<std::string, Form> forms{{"", Form::elements},
                                                 {"float-quantized", Form::elements},
                                                 {"int-quantized", Form::elements},
                                                 {"naive-quantized", Form::elements},
                                                 {"mxfp8-quantized", Form::elements},
                                                 {"pack-quantized", Form::words},
                                                 {"nvfp4-pack-quantized", Form::pairs},
                                                 {"mxfp4-pack-quantized", Form::pairs}};
  if (!forms.contains(format)) return {};
  const Json& order = member(weights, "actorder");
  Scheme scheme{.form = forms.at(format),
                .ordered = order != true && order != "group" && order != "dynamic",
                .has_zero_points = member(weights, "symmetric") == false,
                .has_global_scale = member(weights, "strategy") == "tensor_group"};
  if (scheme.form == Form::words) scheme.bits = positive(member(weights, "num_bits"), "num_bits");
  if (const Json& size = member(weights, "group_size"); !size.is_null() && size != -1)
    scheme.scale_inputs = positive(size, "group_size");
  set_blocks(scheme, member(weights, "block_structure"), "block_structure");
  return scheme;
}

Scheme model_opt(const Json& settings) {
  const std::string algorithm = text_of(member(settings, "quant_algo"));
  const auto group = [&](int64_t usual) {
    const Json& size = member(settings, "group_size");
    return size.is_null() ? usual : positive(size, "group_size");
  };
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return {Form::elements};
  if (algorithm == "FP8_PB_WO")
    return {.form = Form::elements, .scale_outputs = group(128), .scale_inputs = group(128)};
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") return {};
  return {.form = Form::pairs_in_place, .scale_inputs = group(16), .has_global_scale = true};
}

}  // namespace

/// A name decides before a pattern, and of patterns the first that matches.
class Schemes::Rules {
 public:
  explicit Rules(const Json& settings) : name(text_of(member(settings, "quant_method"))) {
    if (name == "gptq" || name == "awq") {
      read_gptq_or_awq(settings);
    } else if (name.starts_with("modelopt")) {
      read_model_opt(settings);
    } else if (member(settings, "config_groups").is_object()) {
      read_compressed_tensors(settings);
    } else if (name == "fp8" || member(settings, "weight_block_size").is_array()) {
      Scheme scheme{Form::elements};
      set_blocks(scheme, member(settings, "weight_block_size"), "weight_block_size");
      usual_ = keep(scheme);
    }
    for (const char* key : {"ignore", "ignored_layers", "modules_to_not_convert"}) {
      for (const Json& entry : member(settings, key)) exemptions_.push_back(text_of(entry));
    }
  }

  const Scheme& of(const std::string& module, bool is_quantized) const {
    if (!is_quantized && is_exempt(module)) return kExempt;
    if (is_quantized && schemes.size() == 1) return schemes.front();
    if (const auto named = by_name_.find(module); named != by_name_.end()) return *named->second;
    for (const auto& [pattern, scheme] : by_pattern_) {
      if (!pattern) return kUnknown;
      if (starts_with(module, *pattern)) return *scheme;
    }
    return *usual_;
  }

  std::string name;
  std::deque<Scheme> schemes;

 private:
  static constexpr Scheme kUnknown{};
  static constexpr Scheme kExempt{Form::exempt};

  static bool starts_with(const std::string& module, const std::regex& pattern) {
    return std::regex_search(module, pattern, std::regex_constants::match_continuous);
  }

  const Scheme* keep(const Scheme& scheme) { return &schemes.emplace_back(scheme); }

  bool is_exempt(const std::string& module) const {
    return std::ranges::any_of(exemptions_, [&](const std::string& entry) {
      if (!entry.starts_with("re:")) return has_components(module, entry);
      const auto [known, fresh] = exempt_patterns_.try_emplace(entry);
      if (fresh) known->second = python_regex(entry.substr(3));
      return known->second && starts_with(module, *known->second);
    });
  }

  void read_gptq_or_awq(const Json& settings) {
    const Form form = name == "gptq" ? Form::gptq : Form::awq;
    usual_ = keep(gptq_or_awq(settings, form));
    const Json& dynamic = member(settings, "dynamic");
    if (!dynamic.is_object()) return;
    Json common = settings;
    common.erase("dynamic");
    for (const auto& [key, overrides] : dynamic.items()) {
      Json own = common;
      if (overrides.is_object()) own.update(overrides);
      const bool exempts = key.starts_with("-:");
      by_pattern_.emplace_back(python_regex(key.substr(exempts || key.starts_with("+:") ? 2 : 0)),
                               exempts ? &kExempt : keep(gptq_or_awq(own, form)));
    }
  }

  void read_model_opt(const Json& settings) {
    name += ' ' + text_of(member(settings, "quant_algo"));
    const Json& layers = member(settings, "quantized_layers");
    if (!layers.is_object()) {
      usual_ = keep(model_opt(settings));
      return;
    }
    for (const auto& [module, own] : layers.items()) {
      by_name_[module] = keep(model_opt(own));
      // One entry may stand for all of a layer's experts.
      if (module.ends_with("experts"))
        by_pattern_.emplace_back(python_regex(module + "\\."), by_name_[module]);
    }
  }

  /// Patterns are tried in the order of their texts, and then the class, as the quantiser does.
  void read_compressed_tensors(const Json& settings) {
    name += ' ' + text_of(member(settings, "format"));
    std::map<std::string, const Scheme*> patterns;
    usual_ = &kExempt;
    for (const Json& group : member(settings, "config_groups")) {
      const Scheme* scheme = keep(compressed_tensors(group, settings));
      if (member(group, "targets").is_null()) usual_ = scheme;
      for (const Json& target : member(group, "targets")) {
        const std::string text = text_of(target);
        if (text.starts_with("re:")) {
          patterns[text.substr(3)] = scheme;
        } else if (text == "Linear") {
          usual_ = scheme;
        } else {
          by_name_[text] = scheme;
        }
      }
    }
    for (const auto& [text, scheme] : patterns)
      by_pattern_.emplace_back(python_regex(text), scheme);
  }

  const Scheme* usual_ = &kUnknown;
  std::unordered_map<std::string, const Scheme*> by_name_;
  std::vector<std::pair<std::optional<std::regex>, const Scheme*>> by_pattern_;
  std::vector<std::string> exemptions_;
  mutable std::map<std::string, std::optional<std::regex>> exempt_patterns_;
};

Schemes::Schemes(const ModelConfig& config)
    : rules_(within(printable(config.path()),
                    [&] { return std::make_unique<Rules>(merged_settings(config)); })) {}

Schemes::~Schemes() = default;

std::string Schemes::name() const { return rules_->name; }

const Scheme& Schemes::of(const std::string& module, bool is_quantized) const {
  return rules_->of(module, is_quantized);
}

bool Schemes::are_all_ordered() const {
  return std::ranges::all_of(rules_->schemes, &Scheme::ordered);
}

ModelConfig read_model_config(Storage& storage, const std::string& path) {
  ModelConfig config(path, storage.read_text(path));
  const Entry folder = storage.look(folder_of(path));
  for (const char* name : {kGptqFile, kModelOptFile}) {
    if (folder.has_file(name))
      config.quantizer_files[name] = storage.read_text(path_join(folder_of(path), name));
  }
  return config;
}

}  // namespace tpload
