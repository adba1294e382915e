#pragma once

#include <set>
#include <string>
#include <vector>

#include "formats/catalog.h"
#include "pipeline/hardware/hardware.h"

namespace tpload {

/// Some bytes, and the time that they took. Both are 0 if nothing was measured.
struct Speed {
  int64_t bytes = 0;
  double seconds = 0;

  double rate() const { return seconds > 0 ? static_cast<double>(bytes) / seconds : 0; }
  auto fields() { return std::tie(bytes, seconds); }
};

/// The columns of the doctor's table that can be marked.
enum class Trait : std::uint8_t { cpus, gpu, free_memory, cuda, nccl, mpi, files, read, exchange };

/// What one rank found out about itself. Text is empty, and a number -1, where it is not known.
struct RankCheckup {
  std::string host;
  int cpus = -1;
  Equipment equipment;
  std::string gpu_model;
  int64_t free_bytes = -1;  ///< On its GPU, or without one in host memory.
  std::string cuda;
  std::string nccl;
  std::string mpi;
  int64_t files_seen = -1;
  Speed read;
  Speed exchange;

  auto fields() {
    return std::tie(host, cpus, equipment, gpu_model, free_bytes, cuda, nccl, mpi, files_seen, read,
                    exchange);
  }
};

/// What the doctor has found so far.
struct Checkup {
  std::vector<RankCheckup> ranks;
  int64_t files = -1;  ///< The checkpoint's weight files.
  std::string transport = "none";

  std::vector<std::string> errors;  ///< What would stop a load.
  std::vector<std::string> warnings;
  std::set<std::pair<int, Trait>> marks;  ///< By rank: what is at fault, or unlike the others'.

  void mark(const std::vector<int>& odd_ranks, Trait trait) {
    for (const int rank : odd_ranks) marks.emplace(rank, trait);
  }
};

/// Collective. Examines every rank, and the checkpoint at `path` unless that is empty. A check that
/// fails or hangs on some rank is noted, and the others go on. It throws only if the job itself
/// breaks; `checkup` then holds what was found until then.
void examine(Job& job, const std::string& path, const Options& options, Checkup& checkup);

// Its steps.

/// Reads for a short while, past the page cache where that works. Each rank starts at its own place
/// in the files, as in a load. Throws if a read fails.
Speed measure_reading(const std::vector<SourceFile>& files, int rank, int ranks, const Cpus& cpus);

/// Collective. What this rank sends while it receives as much, and all others do the same: over
/// NCCL between GPUs, or with no `runtime` between host memories. A pair is as slow as its slower
/// rank, so each rank tries several partners, on other hosts if there are any, and keeps its best.
Speed measure_exchange(Job& job, GpuRuntime* runtime, int gpu);

/// Each marks the ranks that are at fault or unlike the others in some columns, and says why.
void compare_equipment(const Job& job, Checkup& checkup);
void compare_storage(const Job& job, Checkup& checkup);
void compare_network(const Job& job, Checkup& checkup);

}  // namespace tpload
