#include "operations/load/load.h"
#include "cli/reporting.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/text.h"
#include "pipeline/report/report.h"

namespace tpload {
namespace {

std::string summary_text(const LoadSummary& summary) {
  const auto& [report, mesh, saved_tp, tensors, dtype] = summary;
  int64_t most_placed = 0;
  int64_t sent = 0;
  for (const RankReport& rank : report.ranks) {
    most_placed = std::max(most_placed, rank.bytes_placed);
    sent += rank.bytes_sent;
  }
  const double gigabytes = static_cast<double>(report.bytes_read) / 1e9;
  return cat("Loaded ", counted(tensors, "tensor"), " on ", counted(mesh.size(), "rank"), " in ",
             fixed_point(report.seconds, 3), " s, ", fixed_point(gigabytes / report.seconds, 2),
             " GB/s\n  tp ", saved_tp, " -> ", mesh.tp, mesh.pp > 1 ? cat(" x pp ", mesh.pp) : "",
             mesh.dp > 1 ? cat(" x dp ", mesh.dp) : "", dtype ? cat(", ", *dtype) : "", ", on ",
             split_text(report.ranks[0].device, ':').front(), "; read ",
             format_byte_size(report.bytes_read),
             sent > 0 ? cat(", sent ", format_byte_size(sent), " over ", report.transport) : "",
             "; a rank holds at most ", format_byte_size(most_placed), "\n  ", slowest_text(report),
             '\n');
}

void run_load(const Command& command, Job& job) {
  const std::string save = command.text("save");
  require_report_path(command, job, save);
  const LoadSummary summary =
      load_and_save(job, command.checkpoint, command.options, save, command.flag("force"));
  finish_command(
      command, job, summary.report,
      cat(summary_text(summary), command.options.verify ? "Verified every rank's tensors\n" : "",
          save.empty() ? "" : cat("Saved to ", printable(save), '\n')));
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
