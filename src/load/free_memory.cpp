#include "load/free_memory.h"

#include <filesystem>
#include <fstream>

#include "core/text.h"
#include "core/wire.h"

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

/// The tightest limit from a group up to the root. Cached files make way, so they count as free.
int64_t room_in_cgroup(const CgroupFiles& files, std::filesystem::path group) {
  int64_t room = kNoLimit;
  for (;; group = group.parent_path()) {
    const std::string folder = files.root + group.string();
    if (const auto limit = number_in(folder + files.limit); limit && *limit < kNoLimit) {
      int64_t used = number_in(folder + files.usage).value_or(0);
      for (const char* cache : {"active_file", "inactive_file"}) {
        used -= number_in(folder + "/memory.stat", cat(files.stat_prefix, cache)).value_or(0);
      }
      room = std::min(room, *limit - used);
    }
    if (!group.has_relative_path()) return room;
  }
}

int64_t room_in_cgroups() {
  int64_t room = kNoLimit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = split_text(line, ':');
    if (fields.size() < 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    room = std::min(room, room_in_cgroup(fields[1].empty() ? kCgroupV2 : kCgroupV1, fields[2]));
  }
  return room;
}

int64_t free_on_host(const Job& job, const Mesh& mesh, FreeMemory kind) {
  int64_t sharers = 0;
  for (int rank = 0; rank < job.size(); ++rank) {
    const bool counts =
        kind == FreeMemory::assured || mesh.stage_of(rank) == mesh.stage_of(job.rank());
    sharers += counts && job.host(rank) == job.host(job.rank()) ? 1 : 0;
  }
  const auto available = number_in("/proc/meminfo", "MemAvailable:");
  const int64_t machine = available ? *available * kKiB : kNoLimit;
  // A cgroup may be this rank's own, or the whole job's.
  if (kind == FreeMemory::assured) return std::min(machine, room_in_cgroups()) / sharers;
  return std::min(machine / sharers, room_in_cgroups());
}

struct Room {
  Home home;
  int64_t bytes = 0;

  auto fields() { return std::tie(home.tier, home.stage, bytes); }
};

std::vector<Room> own_rooms(Source& source, const Mesh& mesh, const std::vector<int>& gpus,
                            FreeMemory kind) {
  const int own_stage = mesh.stage_of(source.job().rank());
  const int64_t host = free_on_host(source.job(), mesh, kind);
  std::vector<Room> rooms;
  rooms.reserve(gpus.size() + 1);
  for (int i = 0; i < std::ssize(gpus); ++i) {
    rooms.push_back({Home::of_stage(own_stage + i),
                     gpus[i] < 0 ? host : source.hardware().runtime->free_bytes(gpus[i])});
  }
  // Host memory that already is a stage's cannot be filled twice.
  const bool host_is_spare = kind == FreeMemory::at_most || gpus.empty() || gpus.front() >= 0;
  if (own_stage == mesh.pp - 1 && host_is_spare) rooms.push_back({Home::cpu(), host});
  return rooms;
}

std::string poorest_rooms(const std::vector<std::string>& by_rank) {
  Budgets least;
  for (const std::string& bytes : by_rank) {
    for (const Room& room : from_wire<std::vector<Room>>(bytes)) {
      int64_t& budget = least.try_emplace(room.home, room.bytes).first->second;
      budget = std::min(budget, room.bytes);
    }
  }
  std::vector<Room> rooms;
  for (const auto& [home, bytes] : least) rooms.push_back({home, bytes});
  return to_wire(rooms);
}

}  // namespace

Budgets free_memory(Source& source, const Mesh& mesh, const std::vector<int>& gpus,
                    FreeMemory kind) {
  const int64_t staging = kind == FreeMemory::assured ? source.options().staging : 0;
  const std::string agreed =
      source.job().reduce(to_wire(own_rooms(source, mesh, gpus, kind)), poorest_rooms);
  Budgets budgets;
  for (const Room& room : from_wire<std::vector<Room>>(agreed)) {
    budgets[room.home] = std::max<int64_t>(room.bytes - staging, 0);
  }
  return without_reserve(std::move(budgets), source.options().reserve);
}

}  // namespace tpload
