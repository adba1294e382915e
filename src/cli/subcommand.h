#pragma once

#include <functional>
#include <set>
#include <span>

#include "cli/command.h"
#include "pipeline/option_table.h"

namespace tpload {

class Job;

/// One of the things that `tpload` does. Each takes a checkpoint first.
struct Subcommand {
  struct Argument {
    std::string name;
    std::string help;
    bool required = true;
  };

  struct Option {
    std::string name;
    std::string value_name;  ///< Empty for a flag.
    std::string help;
    std::string group = "Output";  ///< Its heading in --help.
  };

  std::string name;
  std::string purpose;
  std::string examples;
  bool needs_checkpoint = true;
  std::optional<Argument> second_argument;
  std::function<bool(const OptionSpec& option)> takes;
  std::vector<Option> own_options;
  double default_timeout = Options().timeout;

  // One of these is set. Only a job starts MPI.
  void (*run_alone)(const Command& command) = nullptr;
  void (*run_in_job)(const Command& command, Job& job) = nullptr;
};

/// For `takes`.
inline auto options_named(const std::set<std::string_view>& names) {
  return [names](const OptionSpec& option) { return names.contains(option.name); };
}

Subcommand inspect_subcommand();
Subcommand plan_subcommand();
Subcommand load_subcommand();
Subcommand reshard_subcommand();
Subcommand verify_subcommand();
Subcommand doctor_subcommand();

std::span<const Subcommand> subcommands();

}  // namespace tpload
