#include "pipeline/fitting/slot.h"

#include "core/wire.h"

namespace tpload {

std::string Slot::outline() const {
  WireWriter parts;
  parts(name, dtype, shape, tie, keep_fp32, keep_fp32_strict, dtype_is_final, destination,
        storage.has_value(), region.has_value());
  if (storage) parts(storage->strides, storage->gpu);
  if (!region) return parts.take();
  parts(region->whole_shape);
  for (const std::vector<Range>& runs : region->runs) {
    parts(runs.size());
    for (const Range& run : runs) parts(run.begin, run.end);
  }
  return parts.take();
}

}  // namespace tpload
