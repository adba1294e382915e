#include "pipeline/report/trace.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/json.h"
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
class TraceText {
 public:
  explicit TraceText(double origin) : origin_(origin) {}

  void add_rank(int rank, const std::string& name, const std::vector<Timeline::Span>& spans) {
    std::set<int> rows;
    for (const Timeline::Span& span : spans) rows.insert(span.track);
    const int process = next_id_;
    next_id_ += *rows.rbegin() + 1;
    add_metadata("process_name", process, process, {{"name", name}});
    add_metadata("process_sort_index", process, process, {{"sort_index", rank}});
    for (const int row : rows)
      add_metadata("thread_name", process, process + row, {{"name", row_name(row)}});
    for (const auto& [phase, row, begin, end] : spans) {
      add({{"name", phase},
           {"ph", "X"},
           {"pid", process},
           {"tid", process + row},
           {"ts", microseconds(begin)},
           {"dur", microseconds(end) - microseconds(begin)}});
    }
  }

  std::string finish() const { return cat("{\"traceEvents\": [\n", events_, "\n]}\n"); }

 private:
  int64_t microseconds(double time) const { return std::llround((time - origin_) * 1e6); }

  void add_metadata(const char* kind, int process, int thread, const Json& arguments) {
    add({{"name", kind}, {"ph", "M"}, {"pid", process}, {"tid", thread}, {"args", arguments}});
  }

  void add(const Json& event) {
    if (!events_.empty()) events_ += ",\n";
    events_ += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  double origin_;
  int next_id_ = 1;
  std::string events_;
};

std::string trace_of(const Job& job, const std::vector<std::string>& by_rank) {
  std::vector<std::vector<Timeline::Span>> ranks;
  ranks.reserve(by_rank.size());
  double origin = now();
  for (const std::string& bytes : by_rank) {
    ranks.push_back(from_wire<std::vector<Timeline::Span>>(bytes));
    origin = std::min(origin, ranks.back().front().begin);
  }
  TraceText text(origin);
  for (int rank = 0; rank < job.size(); ++rank)
    text.add_rank(rank, job.describe(rank), ranks[rank]);
  return text.finish();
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
