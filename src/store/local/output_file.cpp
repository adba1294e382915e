#include "store/local/output_file.h"

#include <fcntl.h>

#include <fstream>

#include "core/errors.h"
#include "store/local/drafts.h"
#include "store/local/open_file_limit.h"

namespace tpload {
namespace {

Error write_error(const std::string& path) {
  const int code = errno;
  const char* remedy = "; check the folder and its permissions";
  if (code == ENOSPC || code == EDQUOT || code == EFBIG)
    remedy = "; free some space, or write elsewhere";
  if (code == EMFILE) remedy = kRaiseOpenFileLimit;
  return failure(printable(path), ": cannot write: ", errno_text(code), remedy);
}

}  // namespace

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  const auto delay = delay_removal_of_drafts();
  unlink(path_.c_str());
  descriptor_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor_) throw write_error(path_);
}

void OutputFile::write(int64_t offset, const std::byte* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put = pwrite(descriptor_.get(), data + done, bytes - done, offset + done);
    if (put < 0 && errno != EINTR) throw write_error(path_);
    done += std::max<ssize_t>(put, 0);
  }
  if (bytes >= 256 * kKiB) sync_file_range(descriptor_.get(), offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void OutputFile::write(int64_t offset, std::string_view text) {
  write(offset, reinterpret_cast<const std::byte*>(text.data()), std::ssize(text));
}

void OutputFile::finish() {
  if (fsync(descriptor_.get()) != 0 || close(descriptor_.release()) != 0) throw write_error(path_);
}

void write_synced(const std::string& path, std::string_view text) {
  OutputFile file(path);
  file.write(0, text);
  file.finish();
}

void sync_folder(const std::string& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and have no need to.
  if (!folder || (fsync(folder.get()) != 0 && errno != EINVAL)) throw write_error(path);
}

void write_text(const std::string& path, std::string_view text) {
  std::ofstream out(path, std::ios::binary);
  out << text;
  out.close();
  if (!out) throw write_error(path);
}

}  // namespace tpload
