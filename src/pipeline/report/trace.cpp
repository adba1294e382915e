#include "pipeline/report/trace.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/json.h"
#include "core/lists.h"
#include "core/text.h"
#include "core/wire.h"
#include "store/local/drafts.h"
#include "store/local/output_file.h"

namespace tpload {
namespace {

/// A rank's rows: the job's own two, and then the tracks of its timeline.
constexpr int kPhaseRow = 0;
constexpr int kWaitRow = 1;
constexpr int kFirstTrackRow = 2;

std::string row_name(int row) {
  if (row == kPhaseRow) return "phase";
  if (row == kWaitRow) return "awaiting other ranks";
  return row == kFirstTrackRow ? "calling thread" : cat("lane ", row - kFirstTrackRow);
}

std::vector<Timeline::Span> rows_on_common_clock(Job& job, const Timeline& timeline) {
  std::vector<Timeline::Span> rows;
  const auto add_rows = [&](const Timeline& part, int first_row) {
    for (const auto& [phase, track, begin, end] : part.spans())
      rows.push_back({phase, first_row + track, begin, end});
  };
  add_rows(job.phases(), kPhaseRow);
  add_rows(job.waits(), kWaitRow);
  add_rows(timeline, kFirstTrackRow);
  const double offset = job.clock_offset();
  for (Timeline::Span& span : rows) {
    span.begin += offset;
    span.end += offset;
  }
  return rows;
}

/// A rank is shown as a process, and its rows as threads. Perfetto takes id 0 for the kernel's idle
/// task, and wants each thread's id to be unique in the whole trace.
std::string trace_of(const Job& job, const std::vector<std::string>& by_rank) {
  const auto ranks = transformed(by_rank, from_wire<std::vector<Timeline::Span>>);
  double origin = now();
  for (const auto& spans : ranks) origin = std::min(origin, spans.front().begin);
  const auto microseconds = [&](double time) { return std::llround((time - origin) * 1e6); };
  std::string events;
  const auto add = [&](const Json& event) {
    if (!events.empty()) events += ",\n";
    events += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  int process = 1;
  const auto add_metadata = [&](const char* kind, int row, const Json& arguments) {
    add({{"name", kind},
         {"ph", "M"},
         {"pid", process},
         {"tid", process + row},
         {"args", arguments}});
  };
  for (int rank = 0; rank < job.size(); ++rank) {
    std::set<int> rows;
    for (const Timeline::Span& span : ranks[rank]) rows.insert(span.track);
    add_metadata("process_name", 0, {{"name", job.describe(rank)}});
    add_metadata("process_sort_index", 0, {{"sort_index", rank}});
    for (const int row : rows) add_metadata("thread_name", row, {{"name", row_name(row)}});
    for (const auto& [phase, row, begin, end] : ranks[rank]) {
      add({{"name", phase},
           {"ph", "X"},
           {"pid", process},
           {"tid", process + row},
           {"ts", microseconds(begin)},
           {"dur", microseconds(end) - microseconds(begin)}});
    }
    process += *rows.rbegin() + 1;
  }
  return cat("{\"traceEvents\": [\n", events, "\n]}\n");
}

}  // namespace

void write_trace(Job& job, const Timeline& timeline, const std::string& path) {
  if (job.broadcast(path).empty()) return;
  job.reduce(to_wire(rows_on_common_clock(job, timeline)),
             [&](const std::vector<std::string>& by_rank) {
               const std::string text = trace_of(job, by_rank);
               const auto delay = delay_removal_of_drafts();  // No signal is to cut it short.
               write_text(path, text);
               return std::string();
             });
}

}  // namespace tpload
