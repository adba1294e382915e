#include "store/local/local_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <thread>

#include "core/errors.h"
#include "store/local/descriptor.h"
#include "store/local/open_file_limit.h"

namespace tpload {
namespace {

constexpr int kReadRetries = 3;

Stamp regular_stamp(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) {
    throw failure(S_ISDIR(status.st_mode) ? "is a folder" : "is a pipe or a device",
                  ", where a regular file is needed");
  }
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec,
          status.st_ino};
}

Stamp current_stamp(const Descriptor& descriptor) {
  struct stat status {};
  if (fstat(descriptor.get(), &status) != 0) throw failure("cannot stat: ", errno_text());
  return regular_stamp(status);
}

/// Network file systems give these while a server fails over.
bool is_transient(int code) {
  return code == EIO || code == EAGAIN || code == ETIMEDOUT || code == ESTALE;
}

/// Asks for all of `range`, but is content once `needed_end` is reached. Returns 0, or errno.
int read_fully(const Descriptor& descriptor, Range range, int64_t needed_end, std::byte* target) {
  int retries = 0;
  while (range.begin < needed_end) {
    const ssize_t got = pread(descriptor.get(), target, range.size(), range.begin);
    if (got > 0) {
      range.begin += got;
      target += got;
    } else if (got == 0) {
      throw failure("ends before byte ", needed_end,
                    ": it was cut short during the load; restore it and load again");
    } else if (errno != EINTR) {
      if (!is_transient(errno) || retries == kReadRetries) return errno;
      std::this_thread::sleep_for(std::chrono::milliseconds(20 << (2 * retries++)));
    }
  }
  return 0;
}

Error read_error(Range range, int code) {
  return failure("cannot read bytes ", range.begin, " to ", range.end, ": ", errno_text(code),
                 is_transient(code) ? cat(", after ", kReadRetries, " retries") : "",
                 "; check the disk or the mount");
}

std::string unreachable_cause(const std::string& path, int code) {
  std::error_code not_a_link;
  const std::string target = std::filesystem::read_symlink(path, not_a_link);
  if (code == ENOENT && !not_a_link) {
    return cat("is a link to ", in_quotes(target), ", which is missing; download it again");
  }
  if (code == ENOENT) return "is missing; check the path, or copy or download it again";
  return cat("cannot be opened: ", errno_text(code),
             code == EMFILE ? kRaiseOpenFileLimit : "; check the path and its permissions");
}

/// These may give a file a new inode number once the kernel has evicted the old one.
constexpr std::array<unsigned, 6> kRenumberingFileSystems{
    0x65735546 /* FUSE */, 0x01021997 /* 9p */, 0xff534d42 /* CIFS */,
    0xfe534d42 /* SMB2 */, 0x4d44 /* FAT */,    0x2011bab0 /* exFAT */};

bool may_renumber_inodes(const std::string& path) {
  struct statfs system {};
  return statfs(path.c_str(), &system) == 0 &&
         std::ranges::count(kRenumberingFileSystems, static_cast<unsigned>(system.f_type)) > 0;
}

/// It is never mapped: a mapped file that shrinks raises SIGBUS, which a library cannot own. That
/// costs a cast at most an eighth of its time, and a plain read nothing.
class LocalFile final : public File {
 public:
  // O_NONBLOCK keeps a named pipe from blocking the open, and means nothing to a regular file.
  LocalFile(const std::string& path, Access access)
      : File(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (!descriptor_) throw failure(unreachable_cause(path, errno));
    stamp_ = current_stamp(descriptor_);
    fcntl(descriptor_.get(), F_SETFL, 0);
    if (access != Access::direct) return;
    Descriptor direct(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
    if (direct && current_stamp(direct) == stamp_) direct_ = std::move(direct);
  }

  const Stamp& stamp() const override { return stamp_; }

  void check_unchanged() const override {
    if (current_stamp(descriptor_) != stamp_) {
      throw failure("changed during the load; wait until it is fully written, and load again");
    }
  }

  Access best_access() const override { return probe_access(*this, descriptor_.get()); }

  void read_into(Range range, std::byte* target) const override {
    if (const int code = read_fully(descriptor_, range, range.end, target))
      throw read_error(range, code);
  }

  void read_aligned(Range range, std::byte* aligned_target) const override {
    const Range wide{round_down(range.begin, kDirectAlignment),
                     round_up(range.end, kDirectAlignment)};
    // Some file systems accept O_DIRECT on opening, and refuse the read.
    int code = direct_ ? read_fully(direct_, wide, range.end, aligned_target) : EINVAL;
    if (code == EINVAL) code = read_fully(descriptor_, wide, range.end, aligned_target);
    if (code != 0) throw read_error(range, code);
  }

  bool read_scattered(int64_t offset, std::span<const iovec> places) const override {
    ssize_t bytes = 0;
    for (const iovec& place : places) bytes += static_cast<ssize_t>(place.iov_len);
    return preadv(descriptor_.get(), places.data(), static_cast<int>(places.size()), offset) ==
           bytes;
  }

 private:
  Descriptor descriptor_;
  Descriptor direct_;  ///< It bypasses the page cache, if the file system has such a thing.
  Stamp stamp_;
};

class LocalStore final : public Store {
 public:
  Entry list(const std::string& path) const override {
    namespace fs = std::filesystem;
    std::error_code error;
    if (!fs::is_directory(path, error) && !error) return {Entry::Kind::file};
    Entry entry{Entry::Kind::folder};
    for (fs::directory_iterator next(path, error), end; !error && next != end;
         next.increment(error)) {
      std::error_code dangling;
      (next->is_directory(dangling) ? entry.folders : entry.files)
          .push_back(next->path().filename());
    }
    if (error) return {Entry::Kind::missing, unreachable_cause(path, error.value())};
    std::sort(entry.files.begin(), entry.files.end(), natural_less);
    std::sort(entry.folders.begin(), entry.folders.end(), natural_less);
    return entry;
  }

  Stamp stamp_of(const std::string& path) const override {
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) throw failure(unreachable_cause(path, errno));
    return regular_stamp(status);
  }

  bool is_same_version(const std::string& path, const Stamp& a, const Stamp& b) const override {
    return a.size == b.size && a.modified_ns == b.modified_ns &&
           (a.identity == b.identity || may_renumber_inodes(path));
  }

  std::unique_ptr<File> open(const std::string& path, Access access) const override {
    return std::make_unique<LocalFile>(path, access);
  }
};

}  // namespace

std::shared_ptr<const Store> make_local_store() { return std::make_shared<LocalStore>(); }

}  // namespace tpload
