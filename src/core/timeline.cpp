#include "core/timeline.h"

namespace tpload {

std::map<std::string, double> Timeline::seconds_by_phase() const {
  std::map<std::string, std::vector<Span>> by_phase;
  for (const Span& span : spans_) by_phase[span.phase].push_back(span);
  std::map<std::string, double> seconds;
  for (auto& [phase, spans] : by_phase) seconds[phase] = seconds_covered(std::move(spans));
  return seconds;
}

double seconds_covered(std::vector<Timeline::Span> spans) {
  std::ranges::sort(spans, {}, &Timeline::Span::begin);
  double seconds = 0;
  double counted_until = 0;
  for (const Timeline::Span& span : spans) {
    seconds += std::max(0.0, span.end - std::max(span.begin, counted_until));
    counted_until = std::max(counted_until, span.end);
  }
  return seconds;
}

}  // namespace tpload
