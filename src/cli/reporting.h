#pragma once

#include <tpload/report.h>

#include "cli/command.h"
#include "job/job.h"

// For the commands that take --report. Only rank 0 acts.

namespace tpload {

/// The command is yet to make `output_folder`, and the report may go there.
void require_report_path(const Command& command, const Job& job, const std::string& output_folder);

/// Prints the warnings, writes the report, and prints the summary.
void finish_command(const Command& command, Job& job, const Report& report,
                    const std::string& summary);

}  // namespace tpload
