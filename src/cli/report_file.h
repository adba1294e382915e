#pragma once

#include <tpload/report.h>
#include <unistd.h>

#include "cli/command.h"
#include "core/errors.h"
#include "io/output_file.h"
#include "io/storage.h"
#include "job/job.h"

namespace tpload {

/// A command's --report. It is checked first, since a slip in the path should not cost a whole run.
class ReportFile {
 public:
  /// The command is yet to make `output_folder`, and the report may go there.
  ReportFile(const Command& command, const Job& job, const std::string& output_folder)
      : path_(job.rank() == 0 ? command.text("report") : "") {
    if (path_.empty() || folder_of(path_) == output_folder || access(path_.c_str(), W_OK) == 0)
      return;
    if (errno == ENOENT && access(folder_of(path_).c_str(), W_OK) == 0) return;
    throw refusal("--report ", printable(path_), ": cannot write there: ", errno_text());
  }

  void write(const Report& report) const {
    if (!path_.empty()) write_text(path_, to_json(report));
  }

 private:
  std::string path_;
};

}  // namespace tpload
