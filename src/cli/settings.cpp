#include "cli/settings.h"

#include <fstream>

#include "core/errors.h"
#include "core/json.h"
#include "load/option_table.h"

namespace tpload {
namespace {

constexpr const char* kOutput = "Output";

std::vector<Setting> library_settings(const std::function<bool(const OptionSpec&)>& wanted) {
  std::vector<Setting> settings;
  for (const OptionSpec& spec : option_specs()) {
    if (!wanted(spec)) continue;
    settings.push_back({spec.group == OptionSpec::Group::placement ? "Placement" : "Run",
                        std::string(spec.name), std::string(spec.value_name),
                        std::string(spec.help), spec.repeatable,
                        [&spec](Command& command, const std::string& value) {
                          spec.set(command.options, value);
                        }});
  }
  return settings;
}

Setting path_setting(const char* name, const char* value_name, const char* help,
                     std::string Command::*member) {
  return {
      kOutput, name, value_name, help, false, [member](Command& command, const std::string& value) {
        if (value.empty()) throw refusal("the path is empty");
        command.*member = value;
      }};
}

Setting json_setting() {
  return {kOutput, "json",
          "",      "Print JSON",
          false,   [](Command& command, const std::string& value) { command.json = is_on(value); }};
}

Setting progress_setting() {
  return {kOutput,
          "progress",
          "auto|always|never",
          "Draw a progress bar (default: on a terminal)",
          false,
          [](Command& command, const std::string& value) {
            command.progress =
                static_cast<ShowProgress>(choice_index(value, {"auto", "always", "never"}));
          }};
}

std::string scalar_text(const JsonField<Json>& field) {
  const Json& value = field.raw();
  if (value.is_structured() || value.is_null())
    field.reject("expected a string, a number, true or false");
  // Spreadsheets and some languages write every number with a fraction.
  if (value.is_number_float() && std::abs(value.get<double>()) < 0x1p53 &&
      value == value.get<int64_t>()) {
    return cat(value.get<int64_t>());
  }
  return value.is_string() ? field.text() : value.dump();
}

std::vector<std::string> values_in(const JsonField<Json>& field, const Setting& setting) {
  std::vector<std::string> values;
  if (setting.repeatable && field.raw().is_array()) {
    for (const auto& item : field.items()) values.push_back(scalar_text(item));
  } else if (setting.repeatable && field.raw().is_object()) {
    for (const auto& [key, item] : field.members()) values.push_back(key + '=' + scalar_text(item));
  } else {
    values.push_back(scalar_text(field));
  }
  return values;
}

SettingValues parse_config(const std::string& text) {
  std::map<std::string, Setting> known;
  std::vector<std::string> names;
  for (const char* command : {"inspect", "load"}) {
    for (const Setting& setting : settings_of(command)) {
      known.emplace(setting.name, setting);
      names.push_back(setting.name);
    }
  }
  const Json json = parse_ordered_json(text);
  SettingValues values;
  for (const auto& [key, field] : JsonField(json).members()) {
    std::string name = key.starts_with("--") ? key.substr(2) : key;
    std::ranges::replace(name, '_', '-');
    if (!known.contains(name)) field.reject("no such option" + suggest(name, names));
    if (values.contains(name)) field.reject("is given twice; keep one");
    if (!field.raw().is_null()) values[name] = values_in(field, known.at(name));
  }
  return values;
}

}  // namespace

std::vector<Setting> settings_of(const std::string& command_name) {
  std::vector<Setting> settings;
  if (command_name == "inspect") {
    settings = library_settings([](const OptionSpec& spec) { return spec.name == "model"; });
    settings.push_back(json_setting());
  } else {
    settings = library_settings([](const OptionSpec&) { return true; });
    settings.push_back(
        path_setting("save", "DIR", "Write every rank's tensors to this folder", &Command::save));
    settings.push_back(
        path_setting("report", "FILE", "Write a JSON report here", &Command::report));
    settings.push_back(progress_setting());
  }
  return settings;
}

SettingValues read_config_file(const std::string& path) {
  try {
    // It may be a pipe, such as a shell's <(...).
    std::ifstream in(path, std::ios::binary);
    std::string text(kMiB, '\0');
    if (!in || in.read(text.data(), std::ssize(text)).bad())
      throw failure("cannot read: ", errno_text());
    text.resize(in.gcount());
    return parse_config(text);
  } catch (const Error& error) {
    throw refusal("--config ", printable(path), ": ", error.what());
  }
}

}  // namespace tpload
