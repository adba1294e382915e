#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"

namespace tpload {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Tells one version of a file from another.
struct Stamp {
  int64_t size = 0;
  int64_t modified_ns = 0;
  std::uint64_t inode = 0;

  auto fields() { return std::tie(size, modified_ns, inode); }
  auto operator<=>(const Stamp&) const = default;
};

/// A regular file, open for reading from any number of threads. Errors give the cause, and the
/// caller adds the path.
class File {
 public:
  /// Offsets, lengths and buffers of direct reads are multiples of this.
  static constexpr int64_t kDirectAlignment = 4096;

  explicit File(const std::string& path);

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  int64_t size() const { return stamp_.size; }

  /// As it was when opened.
  const Stamp& stamp() const { return stamp_; }

  /// Throws if the file has been written to since then.
  void check_unchanged() const;

  /// Opens a second descriptor that bypasses the page cache, if the file system has such a thing.
  void enable_direct_reads();

  void read(Range range, std::byte* target) const;
  std::string read(Range range) const;

  /// Reads `range` rounded out to kDirectAlignment, bypassing the page cache where that works.
  void read_aligned(Range range, std::byte* aligned_target) const;

 private:
  std::string path_;
  Descriptor descriptor_;
  Descriptor direct_;
  Stamp stamp_;
};

/// Throws why `path` is not a file that can be read.
Stamp stamp_of(const std::string& path);

/// Why `path` cannot be reached, given errno; it names the target of a dangling link.
std::string unreachable_cause(const std::string& path, int code);

}  // namespace tpload
