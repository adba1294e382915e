#include "cli/stopped_ranks.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/text.h"

namespace tpload {
namespace {

bool is_stopped_sibling(const std::filesystem::path& process) {
  std::string line;
  std::getline(std::ifstream(process / "stat"), line);
  // The fields follow the program's name, which stands in brackets and may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  return fields >> state >> parent && parent == getppid() && (state == 'T' || state == 't');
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

std::vector<int> find_stopped_ranks(int job_size) {
  std::vector<int> ranks;
  if (job_size == 1) return ranks;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    const std::filesystem::path& process = entry->path();
    if (!parse_integer(process.filename().string()) || !is_stopped_sibling(process)) continue;
    const int64_t rank = rank_of(process).value_or(-1);
    if (rank >= 0 && rank < job_size) ranks.push_back(static_cast<int>(rank));
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace tpload
