#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cli/subcommand.h"

namespace tpload {

/// An option of one command, whether it comes from a flag or from a --config file.
struct Setting : Subcommand::Option {
  std::function<void(Command&, const std::string& value)> set;
  bool repeatable = false;
};

/// Values as text, by option name.
using SettingValues = std::map<std::string, std::vector<std::string>>;

std::vector<Setting> settings_of(const Subcommand& subcommand);

/// A job file may serve several commands, so it may hold the options of any.
SettingValues read_config_file(const std::string& path);

}  // namespace tpload
