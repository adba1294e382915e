#pragma once

#include <tpload/options.h>

#include <cstdint>
#include <string>

namespace tpload {

enum class ShowProgress : std::uint8_t { automatic, always, never };

/// A command line, parsed.
struct Command {
  std::string name;  ///< Empty if there is only `help` to print.
  std::string help;
  std::string checkpoint;
  Options options;

  bool json = false;
  std::string save;
  std::string report;
  ShowProgress progress = ShowProgress::automatic;
};

/// Refuses a bad command line, or a bad --config file.
Command parse_command(int argc, const char* const* argv);

class Job;

void run_inspect(const Command& command);
void run_load(const Command& command, Job& job);

}  // namespace tpload
