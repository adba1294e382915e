#include "store/memory_file.h"

#include <cstring>
#include <set>

#include "core/errors.h"

namespace tpload {

MemoryFile::MemoryFile(std::vector<Stretch> stretches)
    : File("this rank's memory"), stretches_(std::move(stretches)) {
  std::erase_if(stretches_, [](const Stretch& each) { return each.bytes.size() == 0; });
  std::ranges::sort(stretches_, {}, [](const Stretch& each) { return each.bytes.begin; });
  if (!stretches_.empty()) stamp_.size = stretches_.back().bytes.end;
}

const MemoryFile::Stretch& MemoryFile::stretch_of(Range range) const {
  const auto found = std::ranges::lower_bound(stretches_, range.end, {},
                                              [](const Stretch& each) { return each.bytes.end; });
  if (found != stretches_.end() && found->bytes.begin <= range.begin) return *found;
  throw failure("this rank was asked for bytes that it does not hold; report this as a bug");
}

void MemoryFile::read_into(Range range, std::byte* target) const {
  const Stretch& stretch = stretch_of(range);
  const std::span from(stretch.data + (range.begin - stretch.bytes.begin), range.size());
  if (stretch.gpu >= 0) return download_(stretch.gpu, from, target);
  std::memcpy(target, from.data(), from.size());
}

Memory MemoryFile::find(View view) const {
  const Stretch& stretch = stretch_of(view.byte_range());
  view.offset -= stretch.bytes.begin;
  return {stretch.data, view};
}

std::vector<int> MemoryFile::gpus() const {
  std::set<int> all;
  for (const Stretch& stretch : stretches_) all.insert(stretch.gpu);
  return {all.begin(), all.end()};
}

}  // namespace tpload
