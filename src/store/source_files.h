#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "store/storage.h"

namespace tpload {

/// A checkpoint's files, opened as reader threads ask for them, and few at a time.
class SourceFiles {
 public:
  struct Source {
    Location location;
    Access access = Access::cached;
    std::shared_ptr<const File> file;  ///< If it is open already, and stays so.
  };

  explicit SourceFiles(std::vector<Source> sources);

  const std::string& path(int file) const { return sources_[file].location.path; }
  Access access(int file) const { return sources_[file].access; }

  /// Throws, without the path, unless it is the very file whose header was parsed.
  std::shared_ptr<const File> open(int file);

  /// Call it after the last read. Throws if a file was written to while it was open.
  void check_unchanged();

  void count_read(int64_t bytes) {
    read_calls_.fetch_add(1, std::memory_order_relaxed);
    bytes_from_storage_.fetch_add(bytes, std::memory_order_relaxed);
  }
  int64_t read_calls() const { return read_calls_; }
  int64_t bytes_from_storage() const { return bytes_from_storage_; }

 private:
  std::vector<Source> sources_;
  std::size_t most_open_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const File>> open_;
  std::deque<int> oldest_first_;
  std::vector<int> closed_;
  std::atomic<int64_t> read_calls_ = 0;
  std::atomic<int64_t> bytes_from_storage_ = 0;
};

}  // namespace tpload
