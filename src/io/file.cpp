#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "core/errors.h"
#include "io/open_file_limit.h"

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

Stamp stamp_of(const Descriptor& descriptor) {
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

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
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

Stamp stamp_of(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw failure(unreachable_cause(path, errno));
  return regular_stamp(status);
}

// O_NONBLOCK keeps a named pipe from blocking the open, and means nothing to a regular file.
File::File(const std::string& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!descriptor_) throw failure(unreachable_cause(path, errno));
  stamp_ = stamp_of(descriptor_);
  fcntl(descriptor_.get(), F_SETFL, 0);
}

void File::check_unchanged() const {
  if (stamp_of(descriptor_) != stamp_) {
    throw failure("changed during the load; wait until it is fully written, and load again");
  }
}

void File::enable_direct_reads() {
  Descriptor direct(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  if (direct && stamp_of(direct) == stamp_) direct_ = std::move(direct);
}

void File::read(Range range, std::byte* target) const {
  if (const int code = read_fully(descriptor_, range, range.end, target)) {
    throw read_error(range, code);
  }
}

std::string File::read(Range range) const {
  if (range.begin < 0 || range.end < range.begin || range.end > size()) {
    throw failure("has ", size(), " bytes, but points at bytes ", range.begin, " to ", range.end,
                  "; it is cut short or damaged, so copy or download it again");
  }
  std::string bytes(range.size(), '\0');
  read(range, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

void File::read_aligned(Range range, std::byte* aligned_target) const {
  const Range wide{round_down(range.begin, kDirectAlignment),
                   round_up(range.end, kDirectAlignment)};
  // Some file systems accept O_DIRECT on opening, and refuse the read.
  int code = direct_ ? read_fully(direct_, wide, range.end, aligned_target) : EINVAL;
  if (code == EINVAL) code = read_fully(descriptor_, wide, range.end, aligned_target);
  if (code != 0) throw read_error(range, code);
}

}  // namespace tpload
