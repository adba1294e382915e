#include "schedule/dealer.h"

namespace tpload {

Dealer::Dealer(const PlanRequest& request, ChunkVisitor visit)
    : request_(request),
      visit_(std::move(visit)),
      readers_(request.teams(), ReaderChoice(request)) {}

void Dealer::cut(const Portion& portion, const View& view, int64_t limit) {
  const auto deal_window = [&](const View& window) {
    if (portion.share != nullptr) {
      regions_.assign(1, {portion.share, window.box});
    } else {
      find_regions(*request_.demands[portion.slot].slicing, window.box, regions_);
    }
    if (regions_.empty()) return;
    Chunk chunk{portion.slot, window, 0, regions_, portion.piece};
    int64_t staged = 0;
    for (const Region& region : regions_) staged += chunk.staged_bytes(region);
    if (staged > 2 * request_.budget.chunk) return cut(portion, window, window.bytes() / 2);
    chunk.reader = portion.team * request_.team().size() + readers_[portion.team].choose(chunk);
    visit_(chunk);
  };
  for_each_window(view, limit, std::cref(deal_window));
}

}  // namespace tpload
