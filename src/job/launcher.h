#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tpload {

/// What started this process, as the environment tells.
struct Launcher {
  enum class Kind : std::uint8_t { none, mpirun, srun, srun_without_pmi, torchrun };

  Kind kind = Kind::none;
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;

  bool offers_mpi() const { return kind == Kind::mpirun || kind == Kind::srun; }
};

/// A launcher passes on the variables of those around it, so the innermost one wins.
Launcher detect_launcher();

/// Slurm's name for this node, else the host's own.
std::string host_name();

}  // namespace tpload
