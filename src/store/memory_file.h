#pragma once

#include <functional>

#include "core/view.h"
#include "store/store.h"

namespace tpload {

/// A rank's own tensors, as stretches of one file that exists nowhere. It never writes to them.
class MemoryFile final : public File {
 public:
  /// More than any read covers, so that none reaches from one tensor into the next.
  static constexpr int64_t kGap = 4 * kMiB;

  struct Stretch {
    Range bytes;
    std::byte* data = nullptr;
    int gpu = -1;  ///< -1 for host memory.
  };

  /// From a GPU to any host memory. Several threads call it.
  using Download = std::function<void(int gpu, std::span<const std::byte> from, std::byte* to)>;

  explicit MemoryFile(std::vector<Stretch> stretches);

  const Stamp& stamp() const override { return stamp_; }
  void check_unchanged() const override {}
  void read_into(Range range, std::byte* target) const override;

  /// Where a view of the file really lies.
  Memory find(View view) const;

  /// Those that hold any of it, -1 included.
  std::vector<int> gpus() const;

  /// It takes this to read what lies on a GPU.
  void download_with(Download download) { download_ = std::move(download); }

 private:
  const Stretch& stretch_of(Range range) const;

  std::vector<Stretch> stretches_;  ///< In order.
  Stamp stamp_;
  Download download_;
};

}  // namespace tpload
