#pragma once

#include <span>

#include "device/device.h"
#include "engine/factor_cache.h"
#include "engine/target.h"
#include "schedule/plan.h"
#include "store/source_files.h"

namespace tpload {

/// A reader thread's own buffer, for what cannot go from the file straight to its place.
struct Bounce {
  static constexpr int64_t kLeast = 32 * kKiB;

  explicit Bounce(int64_t most_bytes);

  int64_t bytes = 0;
  Buffer memory;
};

/// From the first byte of these reads of one file to the last.
Range bytes_covered(std::span<const Read> reads);

/// One thread's way of carrying out reads: into the outbox and the tensors on the host, or into
/// pinned memory for a GPU.
class Reader {
 public:
  Reader(SourceFiles& files, FactorCache& factors, Observer* observer,
         std::span<const Target> targets, bool targets_on_host, Bounce bounce);

  /// Cuts reads into runs for `run`: neighbours in one file, about one request's worth.
  std::vector<std::span<const Read>> group(std::span<const Read> reads) const;

  Access access(const Read& read) const { return files_.access(read.piece->file); }
  bool is_observed() const { return observer_ != nullptr; }

  // `reads` is one of those runs. Both return the bytes of tensors that they read.

  /// `staging` is the outbox or, for a GPU, the place of the first read's landing.
  int64_t run(std::span<const Read> reads, std::byte* staging);

  /// Reads `stored`, which is all that the run covers or a part of its only read, in one call. A
  /// direct read fills the whole pages around `target`.
  int64_t run_verbatim(std::span<const Read> reads, Range stored, std::byte* target);

 private:
  /// Where stored elements go. Without a target they are only on their way to a composed piece.
  struct Outlet {
    std::span<const Memory> destinations;
    const Target* target = nullptr;
    bool is_kept = false;  ///< Whether the target is among the destinations.
  };

  int64_t window_bytes(Access access, bool composing) const;
  Outlet outlet_for(const Read& read, std::byte* staging, int64_t first_landing);
  void compose(const Read& read, const Outlet& outlet);
  void compose_block(const Piece& piece, const Box& block, const Outlet& outlet);
  void gather(const Piece& piece, const Memory& memory);
  void use_file(int file);
  void transfer(const View& stored, const Outlet& outlet);
  bool read_in_place(const View& window, const Outlet& outlet);
  bool scatter_rows(const View& window, const Outlet& outlet);
  void deliver(const Memory& source, const Outlet& outlet) const;
  void observe(const Memory& read, const Outlet& outlet) const;
  void fetch(Range range);
  void read_stored(Range range, std::byte* target);

  SourceFiles& files_;
  FactorCache& factors_;
  Observer* observer_;
  std::span<const Target> targets_;
  bool targets_on_host_;
  Bounce bounce_;  ///< While composing, its second half holds the result and one term.

  // The run at hand.
  int file_index_ = -1;
  std::shared_ptr<const File> file_;
  Access access_ = Access::cached;
  Range fetched_;  ///< The bytes of the file that are in the bounce buffer.
  std::vector<Memory> destinations_;
  std::vector<iovec> places_;
};

}  // namespace tpload
