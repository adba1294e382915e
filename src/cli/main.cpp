#include <unistd.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <thread>

#include "cli/console.h"
#include "cli/subcommand.h"
#include "core/errors.h"
#include "job/job.h"
#include "job/launcher.h"
#include "job/runtimes.h"

namespace tpload {
namespace {

/// After a failure, clean-up may wait on a hung read or a lost peer, but not for longer than this.
constexpr std::chrono::seconds kCleanUpLimit(3);

int exit_status(const Error& error) { return static_cast<int>(error.kind()); }

void report_failure(const Error& error, bool reporter) {
  if (reporter) print_error(error.what());
  std::thread([status = exit_status(error)] {
    std::this_thread::sleep_for(kCleanUpLimit);
    _exit(status);
  }).detach();
}

/// Runs `work` on the ranks that the launcher started, so that a failure is told once.
int run_as_job(const Command& command, const std::function<void(Job&)>& work) {
  std::unique_ptr<Peers> peers = connect_launched_ranks(command.options.timeout);
  const bool uses_mpi = peers != nullptr;
  const bool draws = (!uses_mpi || peers->rank() == 0) && wants_progress_bar(command.progress);
  int status = 0;
  try {
    Job job(std::move(peers), command.options.timeout,
            {draws ? draw_progress : nullptr, report_failure});
    job.run([&] { work(job); });
  } catch (const Error& error) {
    status = exit_status(error);
  }
  if (uses_mpi) load_mpi_runtime().finalize();
  return status;
}

int run_command(int argc, const char* const* argv) {
  Command command;
  try {
    command = parse_command(argc, argv);
  } catch (const Error& error) {
    if (!detect_launcher().offers_mpi()) throw;
    return run_as_job({}, [&](Job&) { throw Error(error); });
  }
  const Subcommand* subcommand = command.subcommand;
  if (subcommand != nullptr && subcommand->run_in_job != nullptr) {
    return run_as_job(command, [&](Job& job) { subcommand->run_in_job(command, job); });
  }
  if (detect_launcher().rank != 0) return 0;
  if (subcommand != nullptr) subcommand->run_alone(command);
  if (!(std::cout << command.help << std::flush)) throw failure("cannot write to standard output");
  return 0;
}

}  // namespace
}  // namespace tpload

int main(int argc, char** argv) {
  // A file-size limit should be a write error that names the file.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return tpload::run_command(argc, argv);
  } catch (...) {
    const tpload::Error error = tpload::current_error();
    tpload::print_error(error.what());
    return tpload::exit_status(error);
  }
}
