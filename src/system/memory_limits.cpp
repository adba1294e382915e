#include "system/memory_limits.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "core/text.h"

namespace tpload {
namespace {

constexpr int64_t kNoLimit = int64_t{1} << 60;

/// The number after `key` in a file of words, or the first word if there is no key.
std::optional<int64_t> number_in(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  for (bool found = key.empty(); file >> word; found = word == key) {
    if (found) return parse_integer(word);
  }
  return std::nullopt;
}

/// The files of one version of cgroups.
struct CgroupFiles {
  const char* root;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr CgroupFiles kCgroupV1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                "/memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};

void add_limits_up_to_root(const CgroupFiles& files, std::filesystem::path group,
                           std::vector<MemoryLimit>& limits) {
  for (;; group = group.parent_path()) {
    const std::string folder = files.root + group.string();
    if (const auto limit = number_in(folder + files.limit); limit && *limit < kNoLimit) {
      int64_t used = number_in(folder + files.usage).value_or(0);
      for (const char* cache : {"active_file", "inactive_file"}) {
        used -= number_in(folder + "/memory.stat", cat(files.stat_prefix, cache)).value_or(0);
      }
      // Containers have their own names for a group, but find the same inode.
      struct stat status {};
      stat((folder + files.limit).c_str(), &status);
      limits.push_back({status.st_ino, std::max<int64_t>(*limit - used, 0)});
    }
    if (!group.has_relative_path()) return;
  }
}

}  // namespace

std::vector<MemoryLimit> memory_limits() {
  const auto available = number_in("/proc/meminfo", "MemAvailable:");
  std::vector<MemoryLimit> limits{{0, available ? *available * kKiB : kNoLimit}};
  std::ifstream groups("/proc/self/cgroup");
  // Each line is "number:controllers:path", and the path may hold colons itself.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (controllers.empty()) add_limits_up_to_root(kCgroupV2, path, limits);
    if (controllers == "memory") add_limits_up_to_root(kCgroupV1, path, limits);
  }
  return limits;
}

int64_t peak_rss() {
  // getrusage would count the launcher's memory from before the exec.
  return number_in("/proc/self/status", "VmHWM:").value_or(0) * kKiB;
}

}  // namespace tpload
