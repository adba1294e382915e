#include "store/source_files.h"

#include <algorithm>

#include "core/errors.h"
#include "store/local/open_file_limit.h"

namespace tpload {
namespace {

constexpr std::size_t kMostOpenFiles = 128;

void require_same_version(const Stamp& found, const Location& location) {
  const Stamp& parsed = location.stamp;
  if (store_of(location.path)->is_same_version(location.path, found, parsed)) return;
  throw failure(
      "changed after its header was read",
      found.size == parsed.size ? "" : cat(", from ", parsed.size, " to ", found.size, " bytes"),
      "; wait until it is fully written, and load again");
}

}  // namespace

// A file that is read directly takes two descriptors.
SourceFiles::SourceFiles(std::vector<Source> sources)
    : sources_(std::move(sources)),
      most_open_(std::min(kMostOpenFiles, descriptor_share() / 2)),
      open_(sources_.size()) {}

std::shared_ptr<const File> SourceFiles::open(int file) {
  if (sources_[file].file) return sources_[file].file;
  const std::lock_guard lock(mutex_);
  if (open_[file]) return open_[file];
  const Location& location = sources_[file].location;
  std::shared_ptr<const File> opened =
      store_of(location.path)->reopen(location.path, location.stamp, access(file));
  require_same_version(opened->stamp(), location);
  // It holds no descriptor, and each of its reads is checked.
  if (access(file) == Access::remote) return open_[file] = opened;
  if (oldest_first_.size() == most_open_) {
    closed_.push_back(oldest_first_.front());
    open_[oldest_first_.front()] = nullptr;
    oldest_first_.pop_front();
  }
  oldest_first_.push_back(file);
  open_[file] = opened;
  return opened;
}

void SourceFiles::check_unchanged() {
  const std::lock_guard lock(mutex_);
  for (const int file : oldest_first_) {
    within(printable(path(file)), [&] { open_[file]->check_unchanged(); });
  }
  for (const int file : closed_) {
    within(printable(path(file)), [&] {
      require_same_version(store_of(path(file))->stamp_of(path(file)), sources_[file].location);
    });
  }
  closed_.clear();
}

}  // namespace tpload
