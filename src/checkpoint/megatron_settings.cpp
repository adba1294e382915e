#include "checkpoint/megatron_settings.h"

#include "checkpoint/translation.h"
#include "formats/megatron/megatron_args.h"
#include "model/builtin.h"
#include "model/names.h"

namespace tpload {
namespace {

// The two lists of the note.
constexpr const char* kNotedSettings = "settings";
constexpr const char* kNotedWeights = "weights";

std::vector<std::string> noted_args(const ModelConfig& config, const char* list) {
  const std::string key = dotted(kUntranslatedArgs, list);
  if (config.find(key).is_null()) return {};
  return within(printable(config.path()), [&] { return JsonField(config.find(key), key).texts(); });
}

Translation translate_args(const Catalog& catalog, const ModelConfig& given) {
  const ModelConfig source(path_join(catalog.folder, "args"), catalog.megatron_args);
  Translation translation = translate("megatron_to_hf", source, given, std::nullopt);
  for (const auto& [key, file] : catalog.varying_args) {
    if (translation.consulted.contains(key)) throw different_saves(catalog, file);
  }
  return translation;
}

Json with_note(Json config, const std::vector<std::string>& settings,
               const std::vector<std::string>& weights) {
  Json note;
  if (!settings.empty()) note[kNotedSettings] = settings;
  if (!weights.empty()) note[kNotedWeights] = weights;
  if (!note.is_null()) config[kUntranslatedArgs] = std::move(note);
  return config;
}

}  // namespace

ModelConfig with_megatron_args(ModelConfig given, const Catalog& catalog,
                               std::vector<std::string>& warnings) {
  if (catalog.megatron_args.empty()) return given;
  const Translation translation = translate_args(catalog, given);
  const std::vector<std::string>& weights = translation.lost_in_weights;
  std::ranges::copy(translation.warnings, std::back_inserter(warnings));
  if (given.text().empty()) {
    if (!translation.applies) return given;
    return {path_join(catalog.folder, "config.json"),
            config_text(with_note(translation.written, translation.lost, weights))};
  }
  std::vector<std::string> unconfirmed = translation.disputed;
  std::ranges::copy_if(translation.lost, std::back_inserter(unconfirmed),
                       [&](const auto& lost) { return std::ranges::count(weights, lost) == 0; });
  if (!unconfirmed.empty())
    warnings.push_back(unconfirmed_settings_warning("Megatron's args", unconfirmed));
  if (weights.empty()) return given;
  return given.edited(with_note(given.editable(), {}, weights));
}

std::string untranslated_args_warning(const ModelConfig& config) {
  std::vector<std::string> noted = noted_args(config, kNotedSettings);
  if (noted.empty()) noted = noted_args(config, kNotedWeights);
  if (noted.empty()) return "";
  return cat("these weights need Megatron's ", listed_settings(noted),
             ", which their config does not express");
}

void require_translated_args(const ModelConfig& config) {
  const std::vector<std::string> lost = noted_args(config, kNotedSettings);
  if (lost.empty()) return;
  throw untranslatable(cat(printable(folder_of(config.path())), ": Megatron's args"), lost);
}

void require_usual_weights(const Checkpoint& checkpoint) {
  const std::vector<std::string> noted = noted_args(checkpoint.config, kNotedWeights);
  const bool is_users_own =
      checkpoint.model &&
      std::ranges::count(builtin_architectures(), checkpoint.model->architecture.name,
                         &BuiltinArchitecture::name) == 0;
  if (noted.empty() || is_users_own) return;
  throw refusal(printable(checkpoint.folder), ": Megatron's ", listed_settings(noted),
                " gives the weights another meaning than other formats do, and they are not ",
                "converted; keep their native layout, or describe them in a --model file");
}

}  // namespace tpload
