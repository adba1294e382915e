#include "engine/timeline.h"

#include <algorithm>

namespace tpload {

std::map<std::string, double> Timeline::seconds_by_phase() const {
  std::vector<Span> in_order = spans_;
  std::ranges::sort(in_order, {}, &Span::begin);
  std::map<std::string, double> seconds;
  std::map<std::string, double> counted_until;
  for (const Span& span : in_order) {
    double& until = counted_until[span.phase];
    seconds[span.phase] += std::max(0.0, span.end - std::max(span.begin, until));
    until = std::max(until, span.end);
  }
  return seconds;
}

}  // namespace tpload
