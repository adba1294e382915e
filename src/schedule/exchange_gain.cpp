#include "schedule/exchange_gain.h"

namespace tpload {
namespace {

// Typical of a host with 8 GPUs. None of them is measured at run time.
constexpr double kNcclStartSeconds = 2;
constexpr double kCachedBytesPerRankSecond = 10e9;
constexpr double kStorageBytesPerJobSecond = 2e9;

/// What reading a part costs, in bytes: a gap is read through, or takes another request.
double cost_of_reading(const View& part, bool cached) {
  const int64_t runs = part.bytes() / part.run();
  const int64_t gaps = std::max<int64_t>(part.span() - part.bytes(), 0);
  return static_cast<double>(part.bytes()) +
         std::min(static_cast<double>(gaps),
                  static_cast<double>(runs) * static_cast<double>(cheap_gap(cached)));
}

}  // namespace

bool exchange_repays_nccl_start(const PlanRequest& request) {
  const auto must_share = [](const FileTraits& file) {
    return file.remote || !file.readers.empty();
  };
  if (std::ranges::any_of(request.files, must_share)) return true;
  // NCCL starts while the parts that need no exchange are read.
  double stall = kNcclStartSeconds;
  double saved = 0;
  for (const Demand& demand : request.demands) {
    if (saved > stall) break;
    for (const Piece& piece : demand.pieces) {
      const FileTraits& file = request.files[piece.file];
      const double rate =
          file.cached ? kCachedBytesPerRankSecond * request.mesh.size() : kStorageBytesPerJobSecond;
      for (const Share& share : demand.slicing->near(piece.view.box)) {
        const std::optional<Box> box = intersect(share.box, piece.view.box);
        if (!box) continue;
        const View part = piece.view.narrowed(*box);
        const int64_t holders =
            std::ssize(share.holders) * std::ssize(demand.stages) * request.mesh.dp;
        const double once = static_cast<double>(part.bytes()) / rate;
        if (holders == 1 && file.is_worth_reading_alone(part)) {
          stall -= once;
        } else {
          saved += static_cast<double>(holders) * cost_of_reading(part, file.cached) / rate - once;
        }
      }
    }
  }
  return saved > stall;
}

}  // namespace tpload
