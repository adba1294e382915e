#include "io/source_files.h"

#include <sys/vfs.h>

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "io/open_file_limit.h"

namespace tpload {
namespace {

constexpr std::size_t kMostOpenFiles = 128;

/// These may give a file a new inode number once the kernel has evicted the old one.
constexpr std::array<unsigned, 6> kRenumberingFileSystems{
    0x65735546 /* FUSE */, 0x01021997 /* 9p */, 0xff534d42 /* CIFS */,
    0xfe534d42 /* SMB2 */, 0x4d44 /* FAT */,    0x2011bab0 /* exFAT */};

bool may_renumber_inodes(const std::string& path) {
  struct statfs system {};
  return statfs(path.c_str(), &system) == 0 &&
         std::ranges::count(kRenumberingFileSystems, static_cast<unsigned>(system.f_type)) > 0;
}

void require_same_version(Stamp found, const Location& location) {
  const Stamp& parsed = location.stamp;
  if (found.inode != parsed.inode && may_renumber_inodes(location.path)) found.inode = parsed.inode;
  if (found == parsed) return;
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
  const std::lock_guard lock(mutex_);
  if (open_[file]) return open_[file];
  auto opened = std::make_shared<File>(path(file));
  require_same_version(opened->stamp(), sources_[file].location);
  if (access(file) == Access::direct) opened->enable_direct_reads();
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
    within(printable(path(file)),
           [&] { require_same_version(stamp_of(path(file)), sources_[file].location); });
  }
  closed_.clear();
}

}  // namespace tpload
