#include "store/local/open_file_limit.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

namespace tpload {

std::size_t descriptor_share() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  rlim_t spare = limit.rlim_cur;
  std::error_code error;
  for (std::filesystem::directory_iterator next("/proc/self/fd", error), end;
       !error && next != end && spare > 0; next.increment(error)) {
    --spare;
  }
  return std::max<rlim_t>(spare / 4, 2);
}

}  // namespace tpload
