#include "operations/save/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>

#include "core/address.h"
#include "core/errors.h"
#include "core/wire.h"
#include "formats/saved/manifest.h"
#include "formats/weight_sets.h"
#include "store/local/drafts.h"
#include "store/local/output_file.h"

namespace tpload {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDraftFolder = "tpload.draft";

/// Another host may be removing it too.
void remove_if_present(const std::string& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) throw failure(printable(path), ": cannot remove: ", error.message());
}

void make_folder(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw failure(printable(path), ": cannot make the folder: ", error.message());
}

/// It is empty, so that it needs no room on a full disk.
Descriptor make_marker(const std::string& folder) {
  const std::string path = path_join(folder, kUnfinishedMarker);
  Descriptor marker(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!marker) {
    throw failure(printable(path), ": cannot write: ", errno_text(),
                  "; check the folder, its permissions and its free space");
  }
  return marker;
}

void mark_unfinished(const std::string& folder) {
  make_marker(folder);
  sync_folder(folder);
}

/// The draft has no subfolders, so that each rank can take its own files out of it.
std::string in_draft(const std::string& draft, const std::string& name) {
  return path_join(draft, join(split_text(name, '/'), "%2F"));
}

/// Whether a loader could take it for weights of the checkpoint that replaces its own.
bool is_conventional_weight_file(std::string_view name) {
  const auto starts = [&](std::string_view start) { return name.starts_with(start); };
  const auto ends = [&](std::string_view end) { return name.ends_with(end); };
  return std::ranges::any_of(std::array{"model", "pytorch_model", "consolidated"}, starts) &&
         std::ranges::any_of(std::array{".safetensors", ".bin", ".pth", ".index.json"}, ends);
}

}  // namespace

struct OutputFolder::Writing {
  bool occupied = false;  ///< The folder held something that stays until the draft is whole.
  bool drafting = false;
  Descriptor folder_lock;
  Descriptor draft_lock;
  std::optional<Draft> listed_draft;
  std::vector<std::string> files;

  void undo(const std::string& folder, const std::string& draft) {
    if (!drafting) return;
    std::error_code ignored;
    if (occupied) fs::remove(path_join(folder, kUnfinishedMarker), ignored);
    for (const std::string& name : files) fs::remove(in_draft(draft, name), ignored);
    draft_lock = Descriptor();
    // The last rank to get here finds only the marker.
    if (LocalStorage().look(draft).files.size() <= 1) fs::remove_all(draft, ignored);
  }
};

OutputFolder::OutputFolder(Job& job, std::string path, bool force)
    : job_(job),
      path_(std::move(path)),
      draft_(path_join(path_, kDraftFolder)),
      force_(force),
      writing_(std::make_shared<Writing>()) {
  for (int rank = 0; rank < job.rank(); ++rank)
    leads_host_ &= job.host(rank) != job.host(job.rank());
  if (job.broadcast(to_wire(path_, force_)) != to_wire(path_, force_))
    throw refusal(
        "the folder to write, or --force, differs from rank 0's; give every rank the same");
  require_usable();
  job.barrier();
}

bool OutputFolder::require_usable() const {
  require_local(path_);
  const Entry entry = LocalStorage().look(path_);
  if (path_.empty() || entry.kind == Entry::Kind::file) {
    throw refusal(in_quotes(path_), " is no folder; name a new or empty folder to save to");
  }
  const bool occupied =
      !entry.has_file(kUnfinishedMarker) && !(entry.files.empty() && entry.folders.empty());
  if (occupied && !force_) {
    throw refusal(printable(path_), ": is not empty; name a new or empty folder, or replace the ",
                  "checkpoint in it with --force");
  }
  return occupied;
}

void OutputFolder::require_apart_from(const Checkpoint& source) const {
  for (const SourceFile& file : source.files) {
    std::error_code error;
    const fs::path target = fs::canonical(file.path, error);
    for (const fs::path& folder :
         {fs::path(source.folder), fs::path(folder_of(file.path)), target.parent_path()}) {
      if (!fs::equivalent(folder, path_, error) && !fs::equivalent(folder, draft_, error)) continue;
      throw refusal(printable(path_), ": holds the source, ", printable(file.path),
                    ", which is never overwritten; name another folder");
    }
  }
}

/// NFS locks a regular file for all hosts, but a folder only for one. A lock ends with the process.
/// Where the file system has no locks, there is none.
Descriptor OutputFolder::lock_marker(const std::string& folder) const {
  Descriptor marker = make_marker(folder);
  if (flock(marker.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw refusal(printable(path_), ": another tpload is writing it; wait, or name another folder");
  return marker;
}

/// One of the two markers is there, and locked, from here until the folder is whole.
void OutputFolder::claim() {
  const auto delay = delay_removal_of_drafts();
  if (!writing_->occupied) writing_->folder_lock = lock_marker(path_);
  make_folder(draft_);
  writing_->draft_lock = lock_marker(draft_);
  own_draft();
}

void OutputFolder::own_draft() {
  writing_->drafting = true;
  writing_->listed_draft.emplace(draft_);
}

void OutputFolder::by_host_leaders(const std::function<void()>& work) {
  if (leads_host_) work();
  job_.barrier();
}

void OutputFolder::begin(const Checkpoint& source) {
  require_apart_from(source);
  job_.undo_on_failure(
      [writing = writing_, folder = path_, draft = draft_] { writing->undo(folder, draft); });
  // The load may have taken minutes.
  writing_->occupied = require_usable();
  job_.barrier();
  by_host_leaders([&] {
    make_folder(path_);
    if (job_.rank() == 0) claim();
  });
  if (job_.rank() != 0) own_draft();
  by_host_leaders([&] {
    const auto delay = delay_removal_of_drafts();
    if (!writing_->occupied) mark_unfinished(path_);
    for (const std::string& name : LocalStorage().look(draft_).files) {
      if (name != kUnfinishedMarker) remove_if_present(path_join(draft_, name));
    }
    make_folder(draft_);
    mark_unfinished(draft_);
  });
}

std::string OutputFolder::add_file(const std::string& name) {
  return in_draft(draft_, writing_->files.emplace_back(name));
}

/// Without its config and index, no other program loads the rest of the old checkpoint.
void OutputFolder::remove_old_checkpoint() const {
  std::vector<std::string> names = LocalStorage().look(path_).files;
  std::stable_partition(names.begin(), names.end(),
                        [](const std::string& name) { return name.ends_with(".json"); });
  for (const std::string& name : names) {
    if (name == kManifestName || is_conventional_weight_file(name) || travels_with_weights(name))
      remove_if_present(path_join(path_, name));
  }
}

void OutputFolder::move_files_up() const {
  for (const std::string& name : writing_->files) {
    const std::string target = path_join(path_, name);
    const bool is_nested = name != name_of(name);
    if (is_nested) make_folder(folder_of(target));
    std::error_code error;
    fs::rename(in_draft(draft_, name), target, error);
    if (error) throw failure(printable(target), ": cannot write: ", error.message());
    if (is_nested) sync_folder(folder_of(target));
  }
}

void OutputFolder::swap_in_draft() {
  job_.barrier();
  writing_->listed_draft.reset();
  if (job_.rank() == 0 && writing_->occupied) writing_->folder_lock = lock_marker(path_);
  by_host_leaders([&] {
    sync_folder(draft_);
    mark_unfinished(path_);
  });
  // The draft is about to be the only whole copy, so first every rank must promise to keep it.
  writing_->drafting = false;
  job_.barrier();
  by_host_leaders([&] { remove_old_checkpoint(); });
  if (job_.rank() != 0) move_files_up();
  job_.barrier();
  if (job_.rank() == 0) move_files_up();
  // NFS keeps a file that is removed while open, under another name.
  writing_->draft_lock = Descriptor();
  job_.barrier();
  by_host_leaders([&] {
    remove_if_present(path_join(draft_, kUnfinishedMarker));
    // Nothing depends on it, and NFS may still keep files of its own there.
    std::error_code ignored;
    fs::remove(draft_, ignored);
    sync_folder(path_);
  });
  by_host_leaders([&] {
    remove_if_present(path_join(path_, kUnfinishedMarker));
    writing_->folder_lock = Descriptor();
    sync_folder(path_);
  });
}

}  // namespace tpload
