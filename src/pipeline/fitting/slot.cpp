#include "pipeline/fitting/slot.h"

namespace tpload {

Memory Slot::memory() const {
  const Storage& held = storage.value();
  Dims strides;
  for (const int64_t elements : held.strides) strides.push_back(elements * width(dtype));
  return {held.data, {Box::whole(shape), 0, strides, dtype}};
}

}  // namespace tpload
