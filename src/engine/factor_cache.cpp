#include "engine/factor_cache.h"

namespace tpload {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

/// Keeps the search short where the tensors are small.
constexpr std::size_t kMostPanels = 256;

/// Rows that lie a multiple of a KiB apart would compete for a few lines of the processor's cache.
int64_t panel_stride(int64_t positions) { return positions + (positions % 256 == 0 ? 16 : 0); }

}  // namespace

int64_t FactorCache::widest_panel(int64_t layers) const {
  constexpr int64_t kWholeVectors = 48;
  const int64_t room = most_bytes_ / (2 * threads_) / (layers * kFloatBytes);
  if (room < 2 * kWholeVectors) return std::max<int64_t>(room, 1);
  return round_down(room - 16, kWholeVectors);
}

std::shared_ptr<const FactorCache::Panel> FactorCache::panel(
    const ProductFactor& factor, int64_t layers, Range positions,
    const std::function<void(Matrix<float>)>& fill) {
  const int64_t stride = panel_stride(positions.size());
  const std::shared_ptr<Panel> found =
      find_or_add(factor, positions, layers * stride * kFloatBytes);
  const std::lock_guard lock(found->filling_);
  if (found->values_.empty()) {
    std::vector<float> values(layers * stride);
    fill({values.data(), stride});
    found->values_ = std::move(values);
    found->stride_ = stride;
  }
  return found;
}

std::shared_ptr<FactorCache::Panel> FactorCache::find_or_add(const ProductFactor& factor,
                                                             Range positions, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.factor == &factor && entry.positions == positions;
  });
  if (known != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, known);
    return known->panel;
  }
  bytes_ += bytes;
  for (auto oldest = entries_.end();
       oldest != entries_.begin() && (bytes_ > most_bytes_ || entries_.size() >= kMostPanels);) {
    const bool is_in_use = (--oldest)->panel.use_count() > 1;
    if (is_in_use) continue;
    bytes_ -= oldest->bytes;
    oldest = entries_.erase(oldest);
  }
  entries_.push_front({&factor, positions, bytes, std::make_shared<Panel>()});
  return entries_.front().panel;
}

}  // namespace tpload
