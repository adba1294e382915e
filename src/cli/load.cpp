#include <iostream>

#include "cli/console.h"
#include "cli/report_file.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "load/report.h"
#include "load/trace.h"
#include "save/save.h"
#include "verify/checked_load.h"

namespace tpload {
namespace {

std::string load_summary(const Loader& loader, const Report& report) {
  int64_t most_placed = 0;
  int64_t sent = 0;
  for (const RankReport& rank : report.ranks) {
    most_placed = std::max(most_placed, rank.bytes_placed);
    sent += rank.bytes_sent;
  }
  const Placement& placement = loader.placement();
  const double gigabytes = static_cast<double>(report.bytes_read) / 1e9;
  return cat(
      "Loaded ", counted(std::ssize(placement.tensors), "tensor"), " on ",
      counted(placement.mesh.size(), "rank"), " in ", fixed_point(report.seconds, 3), " s, ",
      fixed_point(gigabytes / report.seconds, 2), " GB/s\n  tp ", loader.checkpoint().saved_tp,
      " -> ", placement.mesh.tp, placement.mesh.pp > 1 ? cat(" x pp ", placement.mesh.pp) : "",
      placement.mesh.dp > 1 ? cat(" x dp ", placement.mesh.dp) : "",
      placement.model_dtype ? cat(", ", *placement.model_dtype) : "", ", on ",
      split_text(report.ranks[0].device, ':').front(), "; read ",
      format_byte_size(report.bytes_read),
      sent > 0 ? cat(", sent ", format_byte_size(sent), " over ", report.transport) : "",
      "; a rank holds at most ", format_byte_size(most_placed), "\n  ", slowest_text(report), '\n');
}

void run_load(const Command& command, Job& job) {
  const std::string save = command.text("save");
  const ReportFile report_file(command, job, save);
  if (job.broadcast(save) != save)
    throw refusal("--save differs from rank 0's; give every rank the same");
  std::optional<OutputFolder> folder;
  if (!save.empty()) folder.emplace(job, save, command.flag("force"));

  Options options = command.options;
  options.trace.clear();  // It is written below, so that it shows the save too.
  Loader loader(job, command.checkpoint, options);
  if (folder) require_saveable(loader.checkpoint(), loader.placement(), *folder);
  // Damage must not be saved under fresh digests.
  options.verify |= folder && !loader.checkpoint().recorded_digests.empty();
  load_and_check(loader);
  const Report report = loader.report();
  if (job.rank() == 0) {
    for (const std::string& warning : report.warnings) print_warning(warning);
  }
  if (folder)
    save_ranks(job, loader.checkpoint(), loader.placement(), loader.held(), command.options,
               *folder);
  write_trace(job, loader.source().timeline(), command.options.trace);
  if (job.rank() != 0) return;
  report_file.write(report);
  job.enter("finish");
  clear_progress();
  std::cout << load_summary(loader, report)
            << (command.options.verify ? "Verified every rank's tensors\n" : "")
            << (folder ? cat("Saved to ", printable(save), '\n') : "") << std::flush;
}

}  // namespace

Subcommand load_subcommand() {
  return {
      .name = "load",
      .purpose = "Load each rank's slices onto its device",
      .examples =
          "  mpirun -np 4 --bind-to none tpload load Llama-3.1-70B/\n"
          "  srun --mpi=pmix -n 16 tpload load Llama-3.1-70B/ --tp 8 --dp 2 --report load.json\n"
          "  mpirun -np 3 tpload load Meta-Llama-3-8B/ --uneven --dtype fp16 --save llama-tp3/\n",
      .takes = [](const OptionSpec&) { return true; },
      .own_options = {{"save", "DIR", "Write every rank's tensors to this folder"},
                      {"force", "", "Let --save replace a checkpoint, once the new one is whole"},
                      {"report", "FILE", "Write a JSON report here"}},
      .run_in_job = run_load};
}

}  // namespace tpload
