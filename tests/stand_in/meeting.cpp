#include "meeting.h"

#include "misuse.h"

namespace tpload::stand_in {

Meeting::Summary Meeting::summarise(const std::vector<Region>& messages) {
  constexpr std::uint64_t kMultiplier = 0x100000001b3;
  Summary summary{std::ssize(messages)};
  for (const Region& message : messages) {
    summary.bytes += message.size;
    summary.order = summary.order * kMultiplier + message.size;
  }
  return summary;
}

void Meeting::require_match(const Summary& sent, const Summary& expected, int peer) {
  if (sent == expected) return;
  const char* const fault = sent.count != expected.count   ? "unmatched"
                            : sent.bytes != expected.bytes ? "of unequal size"
                                                           : "misordered";
  misuse("NCCL messages with rank ", peer, " are ", fault, ": ", sent.count, " sent (", sent.bytes,
         " bytes), ", expected.count, " expected (", expected.bytes, " bytes)");
}

Meeting::Progress Meeting::flush(const SocketMesh& mesh, int peer) {
  for (; !outgoing_.empty(); outgoing_.pop_front()) {
    if (!mesh.write_some(peer, outgoing_.front())) return Progress::peer_gone;
    if (!outgoing_.front().empty()) break;
  }
  for (; !incoming_.empty(); incoming_.pop_front()) {
    if (!mesh.read_some(peer, incoming_.front())) return Progress::peer_gone;
    if (!incoming_.front().empty()) break;
  }
  return outgoing_.empty() && incoming_.empty() ? Progress::done : Progress::waiting;
}

Meeting::Progress Meeting::advance(const SocketMesh& mesh, int peer) {
  if (stage_ == Stage::fresh) {
    ours_ = {summarise(sends), summarise(receives)};
    outgoing_.emplace_back(std::as_writable_bytes(std::span(&ours_, 1)));
    incoming_.emplace_back(std::as_writable_bytes(std::span(&theirs_, 1)));
    stage_ = Stage::comparing;
  }
  if (stage_ == Stage::comparing) {
    if (const Progress progress = flush(mesh, peer); progress != Progress::done) return progress;
    require_match(ours_.sends, theirs_.receives, peer);
    require_match(theirs_.sends, ours_.receives, peer);
    for (const Region& message : sends) outgoing_.push_back(message.bytes());
    for (const Region& message : receives) incoming_.push_back(message.bytes());
    stage_ = Stage::moving;
  }
  return flush(mesh, peer);
}

}  // namespace tpload::stand_in
