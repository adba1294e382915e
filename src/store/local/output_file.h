#pragma once

#include <string>
#include <string_view>

#include "store/local/descriptor.h"

namespace tpload {

/// A new file, written at given offsets. Errors name it.
class OutputFile {
 public:
  /// Replaces any file of that name, without writing through a link to another.
  explicit OutputFile(std::string path);

  const std::string& path() const { return path_; }

  /// Also starts the way to the disk, so that little is left for `finish` to wait for.
  void write(int64_t offset, const std::byte* data, int64_t bytes);
  void write(int64_t offset, std::string_view text);

  /// Returns once the file is on the disk, and closes it.
  void finish();

 private:
  std::string path_;
  Descriptor descriptor_;
};

/// Writes a whole file, and returns once it is on the disk.
void write_synced(const std::string& path, std::string_view text);

/// Makes a folder's own changes durable: files made, renamed or removed.
void sync_folder(const std::string& path);

/// For a file that the user names, which may be a pipe or /dev/stdout.
void write_text(const std::string& path, std::string_view text);

}  // namespace tpload
