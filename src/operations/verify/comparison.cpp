#include "operations/verify/comparison.h"

#include <mutex>

#include "core/text.h"
#include "job/gather.h"

namespace tpload {

std::vector<Difference> compare_pairs(Mover& mover, const std::vector<ComparedPair>& pairs) {
  std::mutex mutex;
  std::vector<Difference> differences(pairs.size());
  BandStream stream(mover, BandStream::Turns::dealt, "comparing");
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    if (pairs[i].inputs.empty()) continue;
    stream.add(pairs[i].inputs, pairs[i].box, [&, i](std::span<const Memory> bands) {
      const Difference difference = compare_bands(bands[0], bands[1]);
      const std::lock_guard lock(mutex);
      differences[i] += difference;
    });
  }
  stream.finish();
  return sum_over_ranks(mover.job(), differences);
}

std::string describe(const Difference& difference, int64_t elements) {
  return cat(difference.elements, " of ", counted(elements, "element"),
             difference.largest < 0 ? "" : cat(", by at most ", difference.largest));
}

}  // namespace tpload
