#include "cli/siblings.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/text.h"

namespace tpload {
namespace {

/// The letter for the state of a process, if it has our parent.
std::optional<char> state_of_sibling(const std::filesystem::path& process) {
  std::string line;
  std::getline(std::ifstream(process / "stat"), line);
  // The fields follow the program's name, which stands in brackets and may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  if (!(fields >> state >> parent) || parent != getppid()) return std::nullopt;
  return state;
}

std::optional<int64_t> rank_of(const std::filesystem::path& process) {
  std::ifstream variables(process / "environ");
  for (std::string variable; std::getline(variables, variable, '\0');) {
    if (variable.starts_with("PMIX_RANK=") || variable.starts_with("PMI_RANK="))
      return parse_integer(variable.substr(variable.find('=') + 1));
  }
  return std::nullopt;
}

}  // namespace

Siblings find_siblings(int job_size) {
  Siblings siblings;
  if (job_size == 1) return siblings;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    if (!parse_integer(entry->path().filename().string())) continue;
    const std::optional<char> state = state_of_sibling(entry->path());
    const int64_t rank = state ? rank_of(entry->path()).value_or(-1) : -1;
    if (rank < 0 || rank >= job_size) continue;
    (state == 'T' || state == 't' ? siblings.stopped : siblings.awake)
        .push_back(static_cast<int>(rank));
  }
  std::ranges::sort(siblings.awake);
  std::ranges::sort(siblings.stopped);
  return siblings;
}

}  // namespace tpload
