#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "device/sums.h"
#include "schedule/request.h"

namespace tpload {

/// The parts of factors that a rank's reader threads have used last, in fp32. Every band of a
/// weight's rows needs the same columns of one factor, which are so read once.
class FactorCache {
 public:
  /// A run of a factor's positions, with a row for each layer.
  class Panel {
   public:
    Matrix<const float> values() const { return {values_.data(), stride_}; }

   private:
    friend FactorCache;
    std::mutex filling_;
    std::vector<float> values_;
    int64_t stride_ = 0;
  };

  /// It stays within `bytes` if each thread holds at most two panels at a time.
  FactorCache(int64_t bytes, int64_t threads) : most_bytes_(bytes), threads_(threads) {}

  /// The most positions in a panel.
  int64_t widest_panel(int64_t layers) const;

  /// Calls `fill` unless the panel is there. Any thread may call this.
  std::shared_ptr<const Panel> panel(const ProductFactor& factor, int64_t layers, Range positions,
                                     const std::function<void(Matrix<float>)>& fill);

 private:
  struct Entry {
    const ProductFactor* factor = nullptr;
    Range positions;
    int64_t bytes = 0;
    std::shared_ptr<Panel> panel;
  };

  std::shared_ptr<Panel> find_or_add(const ProductFactor& factor, Range positions, int64_t bytes);

  int64_t most_bytes_;
  int64_t threads_;
  std::mutex mutex_;
  std::list<Entry> entries_;  ///< The last one used comes first.
  int64_t bytes_ = 0;
};

}  // namespace tpload
