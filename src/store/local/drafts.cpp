#include "store/local/drafts.h"

#include <chrono>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

namespace tpload {
namespace {

/// mpirun leaves one second between SIGTERM and SIGKILL.
constexpr std::chrono::milliseconds kLongestDelay(500);

struct DraftList {
  std::shared_timed_mutex gate;
  std::mutex mutex;
  std::set<const std::string*> paths;
};

/// Never destroyed, since a signal may come while the process exits.
DraftList& draft_list() {
  static auto* const list = new DraftList;
  return *list;
}

}  // namespace

Draft::Draft(std::string path) : path_(std::move(path)) {
  const std::lock_guard lock(draft_list().mutex);
  draft_list().paths.insert(&path_);
}

Draft::~Draft() {
  const std::lock_guard lock(draft_list().mutex);
  draft_list().paths.erase(&path_);
}

std::shared_lock<std::shared_timed_mutex> delay_removal_of_drafts() {
  return std::shared_lock(draft_list().gate);
}

void remove_drafts() {
  DraftList& list = draft_list();
  static_cast<void>(list.gate.try_lock_for(kLongestDelay));
  list.mutex.lock();
  for (const std::string* path : list.paths) {
    // The other ranks may be adding files to a folder, or removing it too.
    std::error_code error;
    for (int attempt = 0; attempt < 8 && std::filesystem::exists(*path, error); ++attempt)
      std::filesystem::remove_all(*path, error);
  }
}

}  // namespace tpload
