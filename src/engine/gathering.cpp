#include "engine/gathering.h"

#include <set>

namespace tpload {

Gathering::Gathering(const Round& round, const MemoryFile& source, std::span<const Target> targets,
                     std::byte* outbox) {
  std::set<std::pair<int64_t, int64_t>> messages;
  for (const Transfer& send : round.sends) messages.emplace(send.offset, send.bytes);
  for (const Read& read : round.reads) {
    const Memory stored = source.find(read.piece->view);
    const Target& target = targets[read.slot];
    const auto copy_to = [&](const Memory& memory, const std::string* must_stay_finite) {
      for_each_unshuffled(stored.view, read.piece->shuffle, memory,
                          [&](const View& from, const Memory& to) {
                            copies.push_back({{stored.base, from}, to, must_stay_finite});
                          });
    };
    for (const auto& [box, at, outbox_offset] : read.deliveries) {
      const Memory part = stored.narrowed(box);
      bytes += part.view.bytes();
      if (at) {
        const Memory own = target.part(*at, box.shape);
        copy_to({own.base, own.view.moved_to(box.origin)},
                target.must_stay_finite ? target.name : nullptr);
      }
      if (!outbox_offset) continue;
      if (!read.piece->shuffle && part.view.is_dense() &&
          messages.contains({*outbox_offset, part.view.bytes()})) {
        lent[*outbox_offset] = part.data();
      } else {
        copy_to({outbox, View::dense(box, part.view.dtype, *outbox_offset)}, nullptr);
      }
    }
  }
}

}  // namespace tpload
