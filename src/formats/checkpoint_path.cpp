#include "formats/checkpoint_path.h"

#include <filesystem>

#include "core/address.h"
#include "core/text.h"
#include "formats/readers.h"
#include "store/hub_home.h"

namespace tpload {
namespace {

/// Only its name tells that a folder holds one Megatron rank's slices, and "." or a link hides it.
std::string with_rank_folder_named(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  const fs::path typed = fs::path(is_folder ? path : folder_of(path)) / "";
  const fs::path real = fs::canonical(typed, error);
  if (is_megatron_rank_folder(typed.parent_path().filename()) ||
      !is_megatron_rank_folder(real.filename()))
    return path;
  return is_folder ? real : real / name_of(path);
}

}  // namespace

std::string resolve_checkpoint_path(const std::string& checkpoint) {
  std::error_code error;
  if (checkpoint.empty()) return checkpoint;
  if (is_address(checkpoint)) return admit_address(checkpoint);
  if (std::filesystem::exists(checkpoint, error)) return with_rank_folder_named(checkpoint);
  const std::vector<std::string> id_and_revision = split_text(checkpoint, '@');
  const std::vector<std::string> parts = split_text(id_and_revision.front(), '/');
  if (parts.size() > 2 || parts.front().empty()) return checkpoint;
  const std::string revision = id_and_revision.size() > 1 ? id_and_revision[1] : "main";
  return cached_snapshot(id_and_revision.front(), revision).value_or(checkpoint);
}

}  // namespace tpload
