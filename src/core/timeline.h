#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "core/clock.h"

namespace tpload {

/// What one rank was doing when. One thread writes it.
class Timeline {
 public:
  struct Span {
    std::string phase;
    int track = 0;  ///< Spans on one track never overlap. Track 0 is the calling thread's.
    double begin = 0;
    double end = 0;

    auto fields() { return std::tie(phase, track, begin, end); }
  };

  /// Records a span that ends now, and returns the time.
  double add(std::string phase, double begin, int track = 0) {
    return spans_.emplace_back(Span{std::move(phase), track, begin, now()}).end;
  }

  const std::vector<Span>& spans() const { return spans_; }

  /// For each phase, how long at least one of its spans was open.
  std::map<std::string, double> seconds_by_phase() const;

 private:
  std::vector<Span> spans_;
};

/// How long at least one of the spans was open.
double seconds_covered(std::vector<Timeline::Span> spans);

}  // namespace tpload
