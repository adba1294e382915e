#pragma once

#include "schedule/reader_choice.h"

namespace tpload {

/// Cuts portions into chunks, and gives each a reader in the portion's team.
class Dealer {
 public:
  Dealer(const PlanRequest& request, ChunkVisitor visit);

  /// Ranks agree on a team's chunks only if they deal all its portions, in order.
  void deal(const Portion& portion) { cut(portion, portion.view, request_.budget.chunk); }

 private:
  void cut(const Portion& portion, const View& view, int64_t limit);

  const PlanRequest& request_;
  ChunkVisitor visit_;
  std::vector<ReaderChoice> readers_;  ///< By team.
  std::vector<Region> regions_;
};

}  // namespace tpload
