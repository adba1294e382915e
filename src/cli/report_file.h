#pragma once

#include <tpload/report.h>

#include "cli/command.h"
#include "job/job.h"

namespace tpload {

/// A command's --report. Its path and that of --trace are checked first, since a slip in one should
/// not cost a whole run.
class ReportFile {
 public:
  /// The command is yet to make `output_folder`, and the files may go there.
  ReportFile(const Command& command, const Job& job, const std::string& output_folder);

  void write(const Report& report) const;

 private:
  std::string path_;
};

}  // namespace tpload
