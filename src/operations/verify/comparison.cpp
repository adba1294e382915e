#include "operations/verify/comparison.h"

#include "core/text.h"
#include "job/gather.h"

namespace tpload {

Comparison::Comparison(Job& job, int64_t staging, std::size_t pairs)
    : job_(job),
      differences_(pairs),
      stream_(job, staging, BandStream::Turns::dealt, "comparing") {}

void Comparison::add(std::size_t pair, Side a, Side b, const Box& box) {
  stream_.add({{a.mover, a.tensor, a.tensor->dtype}, {b.mover, b.tensor, b.tensor->dtype}}, box,
              [this, pair](std::span<const Memory> bands) {
                const Difference difference = compare_bands(bands[0], bands[1]);
                const std::lock_guard lock(mutex_);
                differences_[pair] += difference;
              });
}

std::vector<Difference> Comparison::finish() {
  stream_.finish();
  return sum_over_ranks(job_, differences_);
}

std::string describe(const Difference& difference, int64_t elements) {
  return cat(difference.elements, " of ", counted(elements, "element"),
             difference.largest < 0 ? "" : cat(", by at most ", difference.largest));
}

}  // namespace tpload
