#include "cli/settings.h"

#include <array>
#include <fstream>

#include "core/errors.h"
#include "core/json.h"
#include "core/lists.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

Setting library_setting(const OptionSpec& spec) {
  constexpr std::array kGroups{"Placement", "Device map", "Run"};
  return {{std::string(spec.name), std::string(spec.value_name), std::string(spec.help),
           kGroups[static_cast<std::size_t>(spec.group)]},
          [&spec](Command& command, const std::string& value) { spec.set(command.options, value); },
          spec.repeatable};
}

Setting own_setting(const Subcommand::Option& option) {
  return {option, [&option](Command& command, const std::string& value) {
            if (value.empty()) throw refusal("the value is empty");
            if (option.value_name.empty()) is_on(value);
            command.own[option.name] = value;
          }};
}

Setting progress_setting() {
  return {{"progress", "auto|always|never", "Draw a progress bar (default: on a terminal)"},
          [](Command& command, const std::string& value) {
            command.progress = static_cast<ShowProgress>(choice_index(value, "auto|always|never"));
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
  if (!setting.repeatable || !field.raw().is_structured()) return {scalar_text(field)};
  if (field.raw().is_array()) return transformed(field.items(), scalar_text);
  return transformed(field.members(), [](const auto& member) {
    return member.first + '=' + scalar_text(member.second);
  });
}

SettingValues parse_config(const std::string& text) {
  std::vector<Setting> known;
  for (const Subcommand& command : subcommands())
    std::ranges::move(settings_of(command), std::back_inserter(known));
  const Json json = parse_ordered_json(text);
  SettingValues values;
  for (const auto& [key, field] : JsonField(json).members()) {
    std::string name = key.starts_with("--") ? key.substr(2) : key;
    std::ranges::replace(name, '_', '-');
    const auto setting = std::ranges::find(known, name, &Setting::name);
    if (setting == known.end())
      field.reject("no such option" + suggest(name, transformed(known, &Setting::name)));
    if (values.contains(name)) field.reject("is given twice; keep one");
    if (!field.raw().is_null()) values[name] = values_in(field, *setting);
  }
  return values;
}

}  // namespace

std::vector<Setting> settings_of(const Subcommand& subcommand) {
  std::vector<Setting> settings;
  for (const OptionSpec& spec : option_specs()) {
    if (!subcommand.takes(spec)) continue;
    Setting& setting = settings.emplace_back(library_setting(spec));
    if (spec.name == "timeout") {
      setting.help =
          cat(split_text(spec.help, '(').front(), "(default: ", subcommand.default_timeout, ")");
    }
  }
  for (const Subcommand::Option& option : subcommand.own_options)
    settings.push_back(own_setting(option));
  if (subcommand.run_in_job != nullptr) settings.push_back(progress_setting());
  return settings;
}

SettingValues read_config_file(const std::string& path) {
  try {
    // It may be a pipe, such as a shell's <(...).
    std::ifstream in(path, std::ios::binary);
    std::string text(kMiB + 1, '\0');
    if (!in || in.read(text.data(), std::ssize(text)).bad())
      throw failure("cannot read: ", errno_text());
    if (in.gcount() > kMiB) throw failure("is over 1 MiB, too long for a job file");
    text.resize(in.gcount());
    return parse_config(text);
  } catch (const Error& error) {
    throw refusal("--config ", printable(path), ": ", error.what());
  }
}

}  // namespace tpload
