#include "cli/command.h"

#include <CLI/CLI.hpp>

#include "cli/settings.h"
#include "cli/subcommand.h"
#include "core/errors.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

void add_subcommand(CLI::App& app, const Subcommand& manual, Command& command, std::string& config,
                    SettingValues& given) {
  CLI::App* subcommand = app.add_subcommand(manual.name, manual.purpose);
  subcommand->footer(cat("Examples:\n", manual.examples));
  subcommand
      ->add_option("CKPT", command.checkpoint,
                   "A folder or a file: a path, s3://, https://, hf://, or a model id in the cache")
      ->type_name("")
      ->required(manual.needs_checkpoint);
  if (const auto& second = manual.second_argument) {
    subcommand->add_option(second->name, command.second_argument, second->help)
        ->type_name("")
        ->required(second->required);
  }
  subcommand->add_option("--config", config, "Any of these options as JSON; flags win")
      ->type_name("FILE");
  for (const Setting& setting : settings_of(manual)) {
    const std::string flag = "--" + setting.name;
    const auto record = [&given, name = setting.name](const CLI::results_t& values) {
      given[name] = values;
      return true;
    };
    CLI::Option* option =
        setting.value_name.empty()
            ? subcommand->add_flag(flag, setting.help)->each([record](const std::string& value) {
                record({value});
              })
            : subcommand->add_option(flag, record, setting.help)->type_name(setting.value_name);
    option->group(setting.group);
    option->multi_option_policy(setting.repeatable ? CLI::MultiOptionPolicy::TakeAll
                                                   : CLI::MultiOptionPolicy::TakeLast);
  }
}

void apply_settings(const SettingValues& flags, const std::string& config, Command& command) {
  const SettingValues from_file = config.empty() ? SettingValues() : read_config_file(config);
  command.options.timeout = command.subcommand->default_timeout;
  for (const Setting& setting : settings_of(*command.subcommand)) {
    const bool flagged = flags.contains(setting.name);
    if (!flagged && !from_file.contains(setting.name)) continue;
    for (const std::string& value : (flagged ? flags : from_file).at(setting.name)) {
      within(
          flagged ? "--" + setting.name : cat("--config ", printable(config), ": ", setting.name),
          [&] { setting.set(command, value); });
    }
  }
  validate(command.options);
}

const Subcommand& chosen_subcommand(const CLI::App& app) {
  return *std::ranges::find(subcommands(), app.get_subcommands().front()->get_name(),
                            &Subcommand::name);
}

/// CLI11 only says that something was not expected.
std::string advice_on_extras(const CLI::App& app) {
  const std::vector<std::string> extras = app.remaining(true);
  if (extras.empty()) return "";
  std::vector<std::string> known;
  if (app.get_subcommands().empty()) {
    for (const Subcommand& manual : subcommands()) known.emplace_back(manual.name);
    return cat(in_quotes(extras.front()), " is no command", suggest(extras.front(), known));
  }
  known.emplace_back("--config");
  for (const Setting& setting : settings_of(chosen_subcommand(app)))
    known.push_back("--" + setting.name);
  return cat(in_quotes(extras.front()), " was not expected",
             extras.front().starts_with('-')
                 ? suggest(split_text(extras.front(), '=').front(), known)
                 : "");
}

}  // namespace

std::span<const Subcommand> subcommands() {
  static const std::array all{inspect_subcommand(), plan_subcommand(),   load_subcommand(),
                              reshard_subcommand(), verify_subcommand(), doctor_subcommand()};
  return all;
}

Command parse_command(int argc, const char* const* argv) {
  Command command;
  std::string config;
  SettingValues flags;
  CLI::App app("Loads a sharded checkpoint onto a job's ranks, at any tensor-parallel size.",
               "tpload");
  app.get_formatter()->column_width(38);
  app.set_version_flag("--version", "tpload " TPLOAD_VERSION);
  app.require_subcommand(1);
  std::string examples;
  for (const Subcommand& manual : subcommands()) {
    add_subcommand(app, manual, command, config, flags);
    examples += manual.examples;
  }
  app.footer(
      cat("Examples:\n", examples,
          "\nExit status: 0 done, 1 the checkpoint or the run failed, 2 the request is wrong."));
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    return {.help = cat(version.what(), '\n')};
  } catch (const CLI::Success&) {
    return {.help = app.help()};
  } catch (const CLI::ParseError& error) {
    const std::string advice = advice_on_extras(app);
    throw refusal(advice.empty() ? printable(error.what()) : advice, " (see tpload --help)");
  }
  command.subcommand = &chosen_subcommand(app);
  apply_settings(flags, config, command);
  return command;
}

}  // namespace tpload
