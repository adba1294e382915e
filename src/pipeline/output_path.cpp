#include "pipeline/output_path.h"

#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "formats/checkpoint_path.h"
#include "formats/saved/manifest.h"
#include "formats/weight_sets.h"
#include "store/storage.h"

namespace tpload {
namespace {

/// 0, or the errno that writing the file would give.
int why_unwritable(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return EISDIR;
  if (access(path.c_str(), W_OK) == 0) return 0;
  return errno == ENOENT && access(folder_of(path).c_str(), W_OK) == 0 ? 0 : errno;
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

}  // namespace

void require_output_path(const char* option, const std::string& path, const std::string& checkpoint,
                         const Options& options, const std::string& output_folder) {
  if (path.empty()) return;
  const bool is_in_output = path_join(folder_of(path), "") == path_join(output_folder, "");
  if (const int code = is_in_output ? 0 : why_unwritable(path))
    throw refusal(option, ' ', printable(path), ": cannot write there: ", errno_text(code));
  std::vector<std::string> checkpoints = options.overlays;
  checkpoints.insert(checkpoints.end(), options.adapters.begin(), options.adapters.end());
  checkpoints.insert(checkpoints.end(), {resolve_checkpoint_path(checkpoint), output_folder});
  std::error_code ignored;
  if (is_checkpoints_file(path, checkpoints) ||
      is_checkpoints_file(std::filesystem::canonical(path, ignored), checkpoints)) {
    throw refusal(option, ' ', printable(path),
                  ": that is the name of a checkpoint's own file; choose another");
  }
}

}  // namespace tpload
