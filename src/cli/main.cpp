#include <csignal>

#include "cli/console.h"
#include "cli/followed_torch.h"
#include "cli/heap.h"
#include "cli/subcommand.h"
#include "cli/watchdog.h"
#include "core/errors.h"
#include "job/job.h"
#include "job/launcher.h"
#include "job/runtimes.h"
#include "pipeline/agreement.h"

namespace tpload {
namespace {

/// The watchdog gives the better account of ranks that never join, so it must come first.
constexpr double kWatchdogsLead = 10;

/// The launcher kills all ranks once one has ended, so the others outwait the one that reports.
constexpr double kUnhurriedSeconds = 2.5;

int exit_status(const Error& error) { return static_cast<int>(error.kind()); }

Job::Hooks command_hooks(const Command& command, const Peers* peers, Watchdog& watchdog) {
  const bool alone = peers == nullptr;
  const bool draws = (alone || peers->rank() == 0) && wants_progress_bar(command.progress);
  return {.on_progress = draws ? draw_progress : nullptr,
          .on_failure =
              [&watchdog](const Error& error, bool reporter) {
                watchdog.end_soon(exit_status(error),
                                  reporter ? Watchdog::kCleanUpSeconds : kUnhurriedSeconds);
                if (reporter) print_error(error.what());
              },
          .on_step =
              [&watchdog, alone](const std::string& phase) {
                watchdog.hear(phase);
                // The results may be going to a pager.
                if (alone && phase == "finish") watchdog.rest();
              }};
}

/// Runs `work` on the ranks that the launcher started, so that a failure is told once.
int run_as_job(const Command& command, const std::function<void(Job&)>& work) {
  const double timeout = usable_timeout(command.options.timeout);
  Watchdog& watchdog = Watchdog::start(timeout);
  watchdog.await_ranks("start", "MPI_Init");
  std::unique_ptr<Peers> peers = connect_launched_ranks(timeout + kWatchdogsLead);
  const bool uses_mpi = peers != nullptr;
  try {
    Job::Hooks hooks = command_hooks(command, peers.get(), watchdog);
    Job job(std::move(peers), timeout, std::move(hooks));
    job.run([&] { work(job); });
  } catch (const Error& error) {
    // It has been told. mpirun may crash or hang if ranks die in MPI_Finalize, so none is hurried.
    watchdog.end_soon(exit_status(error), kUnhurriedSeconds);
    if (uses_mpi) load_mpi_runtime().finalize();
    return exit_status(error);
  }
  if (uses_mpi) {
    watchdog.await_ranks("finish", "MPI_Finalize");
    // A launcher takes a rank that skips it for a failure, though the peer may only have been slow.
    load_mpi_runtime().finalize_regardless();
  }
  watchdog.rest();
  return 0;
}

int run_command(int argc, const char* const* argv) {
  Command command;
  try {
    command = parse_command(argc, argv);
    follow_torch();
  } catch (const Error& error) {
    if (!detect_launcher().offers_mpi()) throw;
    return run_as_job({}, [&](Job&) { throw Error(error); });
  }
  const Subcommand* subcommand = command.subcommand;
  if (subcommand != nullptr && subcommand->run_in_job != nullptr) {
    return run_as_job(command, [&](Job& job) {
      require_same_call(job, subcommand->name);
      subcommand->run_in_job(command, job);
    });
  }
  if (detect_launcher().rank != 0) return 0;
  if (subcommand != nullptr) subcommand->run_alone(command);
  print_result(command.help);
  return 0;
}

}  // namespace
}  // namespace tpload

int main(int argc, char** argv) {
  // A file-size limit should be a write error that names the file.
  std::signal(SIGXFSZ, SIG_IGN);
  tpload::use_huge_pages_for_heap();
  try {
    return tpload::run_command(argc, argv);
  } catch (...) {
    const tpload::Error error = tpload::current_error();
    tpload::print_error(error.what());
    return tpload::exit_status(error);
  }
}
