#include "cli/report_file.h"

#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "formats/checkpoint_path.h"
#include "formats/manifest.h"
#include "formats/weight_sets.h"
#include "io/drafts.h"
#include "io/output_file.h"
#include "io/storage.h"
#include "save/side_files.h"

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

/// It ends in a slash, and has no links.
std::string real_folder(const std::string& path) {
  std::error_code ignored;
  const bool is_file = std::filesystem::is_regular_file(path, ignored);
  const auto absolute = std::filesystem::absolute(is_file ? folder_of(path) : path, ignored);
  return std::filesystem::weakly_canonical(absolute, ignored) / "";
}

/// Weights are known by their names anywhere; a config or a manifest only in a checkpoint's folder.
bool is_checkpoints_file(const std::string& path, const std::vector<std::string>& checkpoints) {
  const std::string name = name_of(path);
  if (is_part_of_a_set(name) && name != kManifestName) return true;
  if (name != kManifestName && !travels_with_weights(name)) return false;
  return std::ranges::any_of(checkpoints, [&](const std::string& checkpoint) {
    return !checkpoint.empty() && real_folder(checkpoint) == real_folder(folder_of(path));
  });
}

void require_no_checkpoints_file(const char* option, const std::string& path,
                                 const std::vector<std::string>& checkpoints) {
  std::error_code ignored;
  if (is_checkpoints_file(path, checkpoints) ||
      is_checkpoints_file(std::filesystem::canonical(path, ignored), checkpoints)) {
    throw refusal(option, ' ', printable(path),
                  ": that is the name of a checkpoint's own file; choose another");
  }
}

}  // namespace

ReportFile::ReportFile(const Command& command, const Job& job, const std::string& output_folder) {
  if (job.rank() != 0) return;
  path_ = command.text("report");
  std::vector<std::string> checkpoints = command.options.overlays;
  checkpoints.insert(checkpoints.end(),
                     {resolve_checkpoint_path(command.checkpoint), output_folder});
  for (const auto& [option, path] :
       {std::pair("--report", path_), {"--trace", command.options.trace}}) {
    require_writable(option, path, output_folder);
    require_no_checkpoints_file(option, path, checkpoints);
  }
}

void ReportFile::write(const Report& report) const {
  const auto delay = delay_removal_of_drafts();  // A signal should not leave half a report.
  if (!path_.empty()) write_text(path_, to_json(report));
}

}  // namespace tpload
