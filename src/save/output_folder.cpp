#include "save/output_folder.h"

#include <filesystem>

#include "core/errors.h"
#include "formats/manifest.h"
#include "formats/weight_sets.h"
#include "io/output_file.h"

namespace tpload {
namespace {

/// Another host may have removed it already.
void remove_if_present(const std::string& path) {
  std::error_code error;
  std::filesystem::remove(path, error);
  if (error) throw failure(printable(path), ": cannot remove: ", error.message());
}

}  // namespace

OutputFolder::OutputFolder(Job& job, std::string path, bool /*force*/)
    : job_(job), path_(std::move(path)) {
  for (int rank = 0; rank < job.rank(); ++rank)
    leads_host_ &= job.host(rank) != job.host(job.rank());
  require_usable();
  job.barrier();
}

void OutputFolder::require_usable() const {
  const Entry entry = LocalStorage().look(path_);
  if (path_.empty() || entry.kind == Entry::Kind::file) {
    throw refusal(in_quotes(path_), " is no folder; name a new or empty folder to save to");
  }
  if (!entry.has_file(kUnfinishedMarker) && !(entry.files.empty() && entry.folders.empty())) {
    throw refusal(printable(path_),
                  ": is not empty, and nothing is overwritten; name a new or empty folder");
  }
}

void OutputFolder::begin() {
  // The load may have taken minutes.
  require_usable();
  job_.barrier();
  if (leads_host_) {
    std::error_code error;
    std::filesystem::create_directories(path_, error);
    if (error) throw failure(printable(path_), ": cannot make the folder: ", error.message());
    write_text(path_join(path_, kUnfinishedMarker),
               "This folder is being written, or its writer died.\n");
    sync_folder(path_);
    for (const std::string& name : LocalStorage().look(path_).files) {
      if (name == kManifestName || match_numbers("model-rank-#-part-#.safetensors", name)) {
        remove_if_present(path_join(path_, name));
      }
    }
  }
  job_.barrier();
}

void OutputFolder::finish() {
  job_.barrier();
  if (leads_host_) sync_folder(path_);
  job_.barrier();
  if (leads_host_) {
    remove_if_present(path_join(path_, kUnfinishedMarker));
    sync_folder(path_);
  }
  job_.barrier();
}

}  // namespace tpload
