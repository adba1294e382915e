#include <unistd.h>

#include <iostream>

#include "cli/command.h"
#include "cli/console.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "io/output_file.h"
#include "save/save.h"

namespace tpload {
namespace {

/// A slip in the path should not cost a whole load.
void require_writable(const char* option, const std::string& path) {
  if (path.empty() || access(path.c_str(), W_OK) == 0) return;
  if (errno == ENOENT && access(folder_of(path).c_str(), W_OK) == 0) return;
  throw refusal(option, ' ', printable(path), ": cannot write there: ", errno_text());
}

std::string load_summary(const Loader& loader, const Report& report) {
  int64_t most_placed = 0;
  int64_t sent = 0;
  for (const RankReport& rank : report.ranks) {
    most_placed = std::max(most_placed, rank.bytes_placed);
    sent += rank.bytes_sent;
  }
  const Placement& placement = loader.placement();
  const double gigabytes = static_cast<double>(report.bytes_read) / 1e9;
  return cat("Loaded ", counted(std::ssize(placement.tensors), "tensor"), " on ",
             counted(placement.mesh.size(), "rank"), " in ", fixed_point(report.seconds, 3), " s, ",
             fixed_point(gigabytes / report.seconds, 2), " GB/s\n  tp ",
             loader.checkpoint().saved_tp, " -> ", placement.mesh.tp,
             placement.mesh.dp > 1 ? cat(" x dp ", placement.mesh.dp) : "",
             placement.model_dtype ? cat(", ", *placement.model_dtype) : "", ", on ",
             split_text(report.ranks[0].device, ':').front(), "; read ",
             format_byte_size(report.bytes_read),
             sent > 0 ? cat(", sent ", format_byte_size(sent), " over ", report.transport) : "",
             "; a rank holds at most ", format_byte_size(most_placed), '\n');
}

}  // namespace

void run_load(const Command& command, Job& job) {
  if (job.rank() == 0 && folder_of(command.report) != command.save)
    require_writable("--report", command.report);
  if (job.broadcast(command.save) != command.save)
    throw refusal("--save differs from rank 0's; give every rank the same");
  std::optional<OutputFolder> folder;
  if (!command.save.empty()) folder.emplace(job, command.save);

  Loader loader(job, command.checkpoint, command.options);
  loader.load();
  const Report report = loader.report();
  if (job.rank() == 0) {
    for (const std::string& warning : report.warnings) print_warning(warning);
  }
  if (folder) save_ranks(loader, *folder);
  if (job.rank() != 0) return;
  if (!command.report.empty()) write_text(command.report, to_json(report));
  job.enter("finish");
  clear_progress();
  std::cout << load_summary(loader, report)
            << (folder ? cat("Saved to ", printable(command.save), '\n') : "") << std::flush;
}

}  // namespace tpload
