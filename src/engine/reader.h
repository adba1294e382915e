#pragma once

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
  int64_t window_bytes(Access access) const;
  void carry_out(const Read& read, std::byte* outbox);
  bool read_in_place(const View& window, const Target& target);
  void read_through_bounce(const View& window, const Target& target);
  void fetch(Range range);

  SourceFiles& files_;
  const ReadObserver& observer_;
  std::span<const Target> targets_;
  bool targets_on_host_;
  int64_t bounce_bytes_;
  Buffer bounce_;

  // The run at hand.
  int file_index_ = 0;
  const File* file_ = nullptr;
  Access access_ = Access::cached;
  Range fetched_;  ///< The bytes of the file that are in the bounce buffer.
  std::vector<Memory> destinations_;
};

}  // namespace tpload
