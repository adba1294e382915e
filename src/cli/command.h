#pragma once

#include <tpload/options.h>

#include <cstdint>
#include <string>

namespace tpload {

enum class ShowProgress : std::uint8_t { automatic, always, never };

struct Subcommand;

/// A command line, parsed.
struct Command {
  const Subcommand* subcommand = nullptr;  ///< Null if there is only `help` to print.
  std::string help;
  std::string checkpoint;
  std::string second_argument;
  Options options;
  ShowProgress progress = ShowProgress::automatic;

  /// The values of the subcommand's own options, by name.
  std::map<std::string, std::string> own;

  /// Empty if it was not given.
  std::string text(const std::string& option) const {
    return own.contains(option) ? own.at(option) : "";
  }
  bool flag(const std::string& option) const { return text(option) == "true"; }
};

/// Refuses a bad command line, or a bad --config file.
Command parse_command(int argc, const char* const* argv);

}  // namespace tpload
