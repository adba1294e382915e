#include "load/report.h"

#include "core/json.h"
#include "core/wire.h"

namespace tpload {
namespace {

template <class Rank>
auto plain_fields(Rank& rank) {
  return std::tie(rank.rank, rank.host, rank.device, rank.bytes_read, rank.bytes_sent,
                  rank.bytes_placed, rank.bytes_from_storage, rank.read_calls, rank.peak_rss,
                  rank.seconds);
}

/// A phase in which nothing happened is reported all the same.
const std::vector<std::string>& phase_names() {
  static const std::vector<std::string> names{"open",   "plan",     "allocate", "read",
                                              "upload", "exchange", "place"};
  return names;
}

Json phases_json(const std::map<std::string, double>& phases) {
  Json json = Json::object();
  for (const std::string& name : phase_names())
    json[name] = phases.contains(name) ? phases.at(name) : 0.0;
  return json;
}

}  // namespace

Report gather_report(Job& job, const RankReport& own, const std::string& transport,
                     const std::vector<std::string>& own_warnings) {
  WireWriter writer;
  std::apply(writer, plain_fields(own));
  for (const std::string& name : phase_names())
    writer(own.phases.contains(name) ? own.phases.at(name) : 0.0);
  writer(own_warnings);

  Report report{.transport = transport};
  for (const std::string& bytes : job.all_gather(writer.take())) {
    WireReader reader(bytes);
    RankReport& rank = report.ranks.emplace_back();
    std::apply(reader, plain_fields(rank));
    for (const std::string& name : phase_names()) {
      reader(rank.phases[name]);
      report.phases[name] = std::max(report.phases[name], rank.phases[name]);
    }
    std::vector<std::string> warnings;
    reader(warnings);
    for (std::string& warning : warnings) {
      if (std::ranges::count(report.warnings, warning) == 0)
        report.warnings.push_back(std::move(warning));
    }
    report.seconds = std::max(report.seconds, rank.seconds);
    report.bytes_read += rank.bytes_read;
  }
  return report;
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
                    {"phases", phases_json(report.phases)},
                    {"warnings", report.warnings},
                    {"ranks", ranks}}) +
         '\n';
}

}  // namespace tpload
