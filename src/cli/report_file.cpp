#include "cli/report_file.h"

#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "io/drafts.h"
#include "io/output_file.h"
#include "io/storage.h"

namespace tpload {
namespace {

/// 0, or the errno that writing the file would give.
int why_unwritable(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return EISDIR;
  if (access(path.c_str(), W_OK) == 0) return 0;
  return errno == ENOENT && access(folder_of(path).c_str(), W_OK) == 0 ? 0 : errno;
}

void require_writable(const char* option, const std::string& path,
                      const std::string& output_folder) {
  if (path.empty() || path_join(folder_of(path), "") == path_join(output_folder, "")) return;
  if (const int code = why_unwritable(path))
    throw refusal(option, ' ', printable(path), ": cannot write there: ", errno_text(code));
}

}  // namespace

ReportFile::ReportFile(const Command& command, const Job& job, const std::string& output_folder) {
  if (job.rank() != 0) return;
  path_ = command.text("report");
  require_writable("--report", path_, output_folder);
  require_writable("--trace", command.options.trace, output_folder);
}

void ReportFile::write(const Report& report) const {
  const auto delay = delay_removal_of_drafts();  // A signal should not leave half a report.
  if (!path_.empty()) write_text(path_, to_json(report));
}

}  // namespace tpload
