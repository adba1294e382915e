#include "cli/reporting.h"

#include <iostream>

#include "cli/console.h"
#include "pipeline/output_path.h"
#include "store/local/drafts.h"
#include "store/local/output_file.h"

namespace tpload {

void require_report_path(const Command& command, const Job& job, const std::string& output_folder) {
  if (job.rank() != 0) return;
  require_output_path("--report", command.text("report"), command.checkpoint, command.options,
                      output_folder);
}

void finish_command(const Command& command, Job& job, const Report& report,
                    const std::string& summary) {
  if (job.rank() != 0) return;
  for (const std::string& warning : report.warnings) print_warning(warning);
  if (const std::string path = command.text("report"); !path.empty()) {
    const auto delay = delay_removal_of_drafts();  // A signal should not leave half a report.
    write_text(path, to_json(report));
  }
  job.enter("finish");
  clear_progress();
  std::cout << summary << std::flush;
}

}  // namespace tpload
