#include "pipeline/report/report.h"

#include <array>
#include <set>

#include "core/json.h"
#include "core/text.h"
#include "job/gather.h"
#include "pipeline/report/trace.h"
#include "system/memory_limits.h"

namespace tpload {
namespace {

/// These are reported even if nothing happened in them.
constexpr std::array kUsualPhases{"open",   "plan",     "allocate", "read",
                                  "upload", "exchange", "place"};

Json phases_json(const std::map<std::string, double>& phases) {
  Json json = Json::object();
  for (const char* name : kUsualPhases) json[name] = 0.0;
  for (const auto& [name, seconds] : phases) json[name] = seconds;
  return json;
}

struct PhaseTime {
  std::string phase;
  double seconds = 0;

  auto fields() { return std::tie(phase, seconds); }
};

/// What a rank tells the others at the end.
struct RankNews : RankReport {
  std::vector<PhaseTime> times;  ///< Its phases, in a form that can be sent.
  PhaseTime work;
  std::vector<std::string> warnings;

  auto fields() {
    return std::tie(rank, host, device, bytes_read, bytes_sent, bytes_placed, bytes_from_storage,
                    read_calls, peak_rss, seconds, times, work, warnings);
  }
};

using Spans = std::vector<Timeline::Span>;

double seconds_outside(Spans spans, const Spans& excluded) {
  spans.insert(spans.end(), excluded.begin(), excluded.end());
  return seconds_covered(std::move(spans)) - seconds_covered(excluded);
}

/// A rank's longest phase, and the time of all its own work. Ranks end together, so the one that
/// held up the others shows only once waits are left out: collectives, and the exchange.
PhaseTime own_work(const Timeline& timeline, const Timeline& waits) {
  std::map<std::string, Spans> by_phase;
  Spans work;
  Spans nested = waits.spans();
  for (const Timeline::Span& span : timeline.spans()) {
    by_phase[span.phase].push_back(span);
    if (span.phase != "exchange") work.push_back(span);
    if (span.track != 0) nested.push_back(span);
  }
  PhaseTime longest;
  for (const auto& [phase, spans] : by_phase) {
    const double seconds = seconds_outside(spans, spans.front().track == 0 ? nested : Spans());
    if (seconds > longest.seconds) longest = {phase, seconds};
  }
  return {longest.phase, seconds_outside(std::move(work), waits.spans())};
}

}  // namespace

Report make_report(Mover& mover, const Journal& journal, const std::string& device,
                   int64_t bytes_placed) {
  Job& job = mover.job();
  RankNews own{{.rank = job.rank(),
                .host = job.host(job.rank()),
                .device = device,
                .bytes_read = mover.bytes_read(),
                .bytes_sent = mover.bytes_sent(),
                .bytes_placed = bytes_placed,
                .bytes_from_storage = mover.files().bytes_from_storage(),
                .read_calls = mover.files().read_calls(),
                .peak_rss = peak_rss(),
                .seconds = std::max(mover.finished_at() - journal.started_at, 0.0)}};
  for (const auto& [phase, seconds] : journal.timeline.seconds_by_phase())
    own.times.push_back({phase, seconds});
  for (const char* phase : kUsualPhases) own.times.push_back({phase, 0});
  write_trace(job, journal.timeline, journal.trace_path);
  own.work = own_work(journal.timeline, job.waits());
  own.warnings = journal.warnings;

  Report report{.transport = mover.transport_name()};
  std::set<std::string> warned;
  double most_work = -1;
  for (const RankNews& news : gather_items(job, std::vector{own})) {
    RankReport& rank = report.ranks.emplace_back(news);
    for (const auto& [phase, seconds] : news.times) {
      rank.phases.emplace(phase, seconds);
      report.phases[phase] = std::max(report.phases[phase], seconds);
    }
    for (const std::string& warning : news.warnings) {
      if (warned.insert(warning).second) report.warnings.push_back(warning);
    }
    if (news.work.seconds > most_work) {
      most_work = news.work.seconds;
      report.slowest_rank = rank.rank;
      report.slowest_phase = news.work.phase;
    }
    report.seconds = std::max(report.seconds, rank.seconds);
    report.bytes_read += rank.bytes_read;
  }
  return report;
}

std::string slowest_text(const Report& report) {
  const RankReport& rank = report.ranks.at(report.slowest_rank);
  const auto phase = rank.phases.find(report.slowest_phase);
  return cat("slowest: rank ", rank.rank, " on ", printable(rank.host), ", in phase '",
             report.slowest_phase, "' (",
             fixed_point(phase == rank.phases.end() ? 0 : phase->second, 3), " s)");
}

std::string to_json(const Report& report) {
  Json ranks = Json::array();
  int64_t bytes_from_storage = 0;
  int64_t read_calls = 0;
  for (const RankReport& rank : report.ranks) {
    bytes_from_storage += rank.bytes_from_storage;
    read_calls += rank.read_calls;
    ranks.push_back({{"rank", rank.rank},
                     {"host", rank.host},
                     {"device", rank.device},
                     {"bytes_read", rank.bytes_read},
                     {"bytes_sent", rank.bytes_sent},
                     {"bytes_placed", rank.bytes_placed},
                     {"bytes_from_storage", rank.bytes_from_storage},
                     {"read_calls", rank.read_calls},
                     {"peak_rss", rank.peak_rss},
                     {"seconds", rank.seconds},
                     {"phases", phases_json(rank.phases)}});
  }
  return dump_json({{"seconds", report.seconds},
                    {"bytes_read", report.bytes_read},
                    {"bytes_from_storage", bytes_from_storage},
                    {"read_calls", read_calls},
                    {"transport", report.transport},
                    {"reused_schedule", report.reused_schedule},
                    {"phases", phases_json(report.phases)},
                    {"slowest_rank", report.slowest_rank},
                    {"slowest_phase", report.slowest_phase},
                    {"warnings", report.warnings},
                    {"ranks", ranks}}) +
         '\n';
}

}  // namespace tpload
