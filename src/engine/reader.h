#pragma once

#include <sys/uio.h>

#include <span>

#include "device/device.h"
#include "engine/target.h"
#include "io/source_files.h"
#include "plan/plan.h"

namespace tpload {

/// One thread's way of carrying out reads: into the outbox, and into tensors on the host.
class Reader {
 public:
  /// The least `bounce_bytes`.
  static constexpr int64_t kLeastBounce = 32 * kKiB;

  Reader(SourceFiles& files, const ReadObserver& observer, std::span<const Target> targets,
         bool targets_on_host, int64_t bounce_bytes);

  /// Cuts reads into runs for `run`: neighbours in one file, about one request's worth.
  std::vector<std::span<const Read>> group(std::span<const Read> reads) const;

  /// `reads` is one of those runs. Returns the bytes of tensors that it read.
  int64_t run(std::span<const Read> reads, std::byte* outbox);

 private:
  /// Where stored elements go. Without a target they are only on their way to a composed piece.
  struct Outlet {
    std::span<const Memory> destinations;
    const Target* target = nullptr;
  };

  int64_t window_bytes(Access access, bool composing) const;
  void carry_out(const Read& read, std::byte* outbox);
  void compose(const Read& read, const Outlet& outlet);
  void gather(const Piece& piece, const Memory& memory);
  void use_file(int file);
  void transfer(const View& stored, const Outlet& outlet);
  bool read_in_place(const View& window, const Outlet& outlet);
  bool scatter_rows(const View& window, const Outlet& outlet);
  void deliver(const Memory& source, const Outlet& outlet) const;
  void fetch(Range range);

  SourceFiles& files_;
  const ReadObserver& observer_;
  std::span<const Target> targets_;
  bool targets_on_host_;
  int64_t bounce_bytes_;
  Buffer bounce_;  ///< While composing, its second half holds the result and one term.

  // The run at hand.
  int file_index_ = -1;
  std::shared_ptr<const File> file_;
  Access access_ = Access::cached;
  Range fetched_;  ///< The bytes of the file that are in the bounce buffer.
  std::vector<Memory> destinations_;
  std::vector<iovec> places_;
};

}  // namespace tpload
