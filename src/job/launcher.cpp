#include "job/launcher.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "core/environment.h"
#include "core/text.h"
#include "store/local/descriptor.h"

namespace tpload {
namespace {

std::optional<int> number_in(const char* variable) {
  const auto number = parse_integer(environment(variable).value_or(""));
  if (!number || *number < 0 || *number > INT32_MAX) return std::nullopt;
  return static_cast<int>(*number);
}

std::optional<Launcher> launcher_from(Launcher::Kind kind, const char* rank, const char* size,
                                      const char* local_rank) {
  const auto own = number_in(rank);
  const auto all = number_in(size);
  if (!own || !all) return std::nullopt;
  return Launcher{kind, *own, *all, number_in(local_rank)};
}

/// The shell of `srun --pty` is no task of ours. The steps that it starts inherit its variables,
/// but not its terminal.
bool is_in_interactive_shell() {
  return environment("SLURM_PTY_PORT") &&
         Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

}  // namespace

Launcher detect_launcher() {
  using Kind = Launcher::Kind;
  if (environment("TORCHELASTIC_RUN_ID")) {
    if (const auto found = launcher_from(Kind::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK"))
      return *found;
  }
  if (const auto found = launcher_from(Kind::mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                       "OMPI_COMM_WORLD_LOCAL_RANK")) {
    return *found;
  }
  // MPICH's and Intel MPI's mpiexec.
  if (environment("MPI_LOCALRANKID")) {
    if (const auto found = launcher_from(Kind::mpirun, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"))
      return *found;
  }
  if (is_in_interactive_shell()) return {};
  const Kind srun =
      environment("PMIX_RANK") || environment("PMI_RANK") ? Kind::srun : Kind::srun_without_pmi;
  // Unlike SLURM_NTASKS, the size of the step is not set in a batch script.
  const auto found = launcher_from(srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
  return found && found->size > 1 ? *found : Launcher();
}

std::string host_name() {
  // mpirun may pass the batch script's node name on to every rank.
  if (const auto node = environment("SLURMD_NODENAME");
      node && !environment("OMPI_COMM_WORLD_RANK"))
    return *node;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace tpload
