#include "pipeline/hardware/free_memory.h"

#include "core/lists.h"
#include "job/gather.h"
#include "system/memory_limits.h"

namespace tpload {
namespace {

/// Collective. A limit may be this rank's own or the whole job's, so each is divided among the
/// ranks that are under it.
int64_t free_on_host(Job& job, const Mesh& mesh, FreeMemory kind) {
  const std::vector<MemoryLimit> limits = memory_limits();
  const std::vector<std::string> by_rank =
      job.all_gather(to_wire(transformed(limits, &MemoryLimit::id)));
  std::map<std::uint64_t, int64_t> sharers;
  for (int rank = 0; rank < job.size(); ++rank) {
    const bool counts =
        kind == FreeMemory::assured || mesh.stage_of(rank) == mesh.stage_of(job.rank());
    if (!counts || job.host(rank) != job.host(job.rank())) continue;
    for (const std::uint64_t id : from_wire<std::vector<std::uint64_t>>(by_rank[rank]))
      ++sharers[id];
  }
  int64_t least = INT64_MAX;
  for (const MemoryLimit& limit : limits) least = std::min(least, limit.room / sharers[limit.id]);
  return least;
}

struct Room {
  Home home;
  int64_t bytes = 0;

  auto fields() { return std::tie(home.tier, home.stage, bytes); }
};

}  // namespace

Budgets free_memory(Job& job, const Hardware& hardware, const Mesh& mesh,
                    const std::vector<int>& gpus, FreeMemory kind) {
  const int own_stage = mesh.stage_of(job.rank());
  const int64_t host = free_on_host(job, mesh, kind);
  std::vector<Room> rooms;
  rooms.reserve(gpus.size() + 1);
  for (int i = 0; i < std::ssize(gpus); ++i) {
    rooms.push_back(
        {Home::of_stage(own_stage + i),
         gpus[i] < 0 ? host : hardware.runtime->free_bytes(gpus[i], hardware.caller.allocator)});
  }
  // Host memory that already is a stage's cannot be filled twice.
  const bool host_is_spare = kind == FreeMemory::at_most || gpus.empty() || gpus.front() >= 0;
  if (own_stage == mesh.pp - 1 && host_is_spare) rooms.push_back({Home::cpu(), host});
  Budgets least;
  for (const auto& [home, bytes] : gather_items(job, rooms)) {
    int64_t& budget = least.try_emplace(home, bytes).first->second;
    budget = std::min(budget, bytes);
  }
  return least;
}

}  // namespace tpload
