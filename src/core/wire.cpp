#include "core/wire.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/errors.h"

namespace tpload {
namespace {

Error garbled() {
  return failure("a message from another rank is garbled; run the same tpload build on every node");
}

}  // namespace

std::string_view WireReader::take(std::size_t count) {
  if (count > rest_.size()) throw garbled();
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return taken;
}

std::size_t WireReader::get_count() {
  std::size_t count = 0;
  get(count);
  if (count > rest_.size()) throw garbled();
  return count;
}

void WireReader::get(Dims& dims) {
  std::uint8_t count = 0;
  get(count);
  dims = Dims::zeros(count);
  for (int axis = 0; axis < count; ++axis) get(dims[axis]);
}

std::uint64_t hash_bytes(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace tpload
