#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/arithmetic.h"

// Where the bytes are. Any number of threads may use a store and its files. An error gives the
// cause, and the caller adds the path.

namespace tpload {

/// What lies at a path.
struct Entry {
  enum class Kind : std::uint8_t { missing, file, folder };

  Kind kind = Kind::missing;
  std::string cause;               ///< Why it is missing.
  std::vector<std::string> files;  ///< Names in a folder, in natural order; dangling links too.
  std::vector<std::string> folders;
  bool is_guessed = false;  ///< The store cannot list it, so there may be more.

  /// If the ranks of a job find different things there, the above is their sum, and these are the
  /// parts.
  std::vector<Entry> parts;
  std::string seen_by;  ///< Of a part: the first rank that finds it.

  bool has_file(std::string_view name) const;
  auto fields() { return std::tie(kind, cause, files, folders, is_guessed); }
};

/// The folder that holds these paths, which are relative to it. It is missing if there are none.
Entry folder_holding(const std::vector<std::string>& paths);

/// Tells one version of a file from another.
struct Stamp {
  int64_t size = 0;
  int64_t modified_ns = 0;
  std::uint64_t identity = 0;  ///< Such as an inode's number.
  std::string tag;             ///< An ETag.
  std::string found_at;        ///< Where a server redirected to. It may be signed: never show it.

  auto fields() { return std::tie(size, modified_ns, identity, tag, found_at); }
  auto operator<=>(const Stamp&) const = default;
};

/// How a file's weights are best read.
enum class Access : std::uint8_t {
  cached,    ///< It is in memory: small reads cost little, and go straight to their tensors.
  direct,    ///< Large reads past the page cache, many at once.
  buffered,  ///< Large reads through the page cache, many at once: for network file systems.
  remote,    ///< Large requests, many at once, and for no byte that is not needed.
};

/// One version of a file, open for reading.
class File {
 public:
  /// Offsets, lengths and buffers of direct reads are multiples of this.
  static constexpr int64_t kDirectAlignment = 4096;

  explicit File(std::string path) : path_(std::move(path)) {}
  virtual ~File() = default;

  const std::string& path() const { return path_; }

  /// As it was when opened.
  virtual const Stamp& stamp() const = 0;
  int64_t size() const { return stamp().size; }

  /// Throws if the file has been written to since then.
  virtual void check_unchanged() const = 0;

  virtual Access best_access() const { return Access::buffered; }

  virtual void read_into(Range range, std::byte* target) const = 0;

  /// Refuses a range that the file does not hold.
  std::string read(Range range) const;

  /// Says that many small reads will follow, which would each take a trip to a server.
  virtual void expect_reads(const std::vector<Range>& /*ranges*/) const {}

  /// Reads `range` rounded out to kDirectAlignment, and bypasses any cache if it was opened to.
  virtual void read_aligned(Range range, std::byte* aligned_target) const;

  /// Fills `places` in turn, from `offset` on, with one request. If it cannot, for whatever reason,
  /// it returns false, and `read_into` must do.
  virtual bool read_scattered(int64_t /*offset*/, std::span<const iovec> /*places*/) const {
    return false;
  }

 private:
  std::string path_;
};

class Store {
 public:
  virtual ~Store() = default;

  /// Begins the work with an address that a user gave. The store keeps any secret in it, and gives
  /// the form to go on with. It asks no server.
  virtual std::string admit(const std::string& path) const { return path; }

  /// The path of what `path` stands for now, even if a branch moves on.
  virtual std::string pin(const std::string& path) const { return path; }

  /// Throws if it cannot tell what is there.
  virtual Entry list(const std::string& path) const = 0;

  /// Throws why `path` is not a file that can be read.
  virtual Stamp stamp_of(const std::string& path) const = 0;

  /// Whether two stamps of `path`, taken at different times, are those of one version.
  virtual bool is_same_version(const std::string& /*path*/, const Stamp& a, const Stamp& b) const {
    return a == b;
  }

  virtual std::unique_ptr<File> open(const std::string& path, Access access) const = 0;

  /// Opens a file whose stamp is known. A remote store asks nothing then, and checks on each read.
  virtual std::unique_ptr<File> reopen(const std::string& path, const Stamp& /*known*/,
                                       Access access) const {
    return open(path, access);
  }

  /// From servers, by this process. It shows that a wait is not in vain.
  virtual int64_t bytes_fetched() const { return 0; }
};

/// From now on, the paths that start with `prefix` belong to `store`.
void mount_store(const std::string& prefix, std::shared_ptr<const Store> store);

/// The local files', unless another is mounted there. The first address mounts the remote ones.
std::shared_ptr<const Store> store_of(const std::string& path);

/// `Store::admit`, with the address in any error.
std::string admit_address(const std::string& address);

inline std::unique_ptr<File> open_file(const std::string& path, Access access = Access::cached) {
  return store_of(path)->open(path, access);
}

}  // namespace tpload
