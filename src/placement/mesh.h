#pragma once

namespace tpload {

/// rank = (replica × pp + stage) × tp + tp index. A seat is a rank's place within its replica.
struct Mesh {
  int tp = 1;
  int pp = 1;
  int dp = 1;

  int seats() const { return tp * pp; }
  int size() const { return seats() * dp; }

  int seat(int stage, int tp_index) const { return stage * tp + tp_index; }
  int rank(int replica, int seat) const { return replica * seats() + seat; }

  int seat_of(int rank) const { return rank % seats(); }
  int stage_of(int rank) const { return seat_of(rank) / tp; }
  int tp_index_of(int rank) const { return rank % tp; }
};

}  // namespace tpload
