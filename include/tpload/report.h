#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tpload {

struct RankReport {
  int rank = 0;
  std::string host;
  std::string device;
  std::int64_t bytes_read = 0;  ///< Of tensors, without headers, gaps or alignment.
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_placed = 0;
  std::int64_t bytes_from_storage = 0;  ///< What its reads asked for, gaps and alignment included.
  std::int64_t read_calls = 0;
  std::int64_t peak_rss = 0;
  double seconds = 0;
  std::map<std::string, double> phases;
};

/// How a load went. Every rank gets the same one.
struct Report {
  /// From first touching the checkpoint until the last byte is in place on the slowest rank.
  double seconds = 0;
  std::int64_t bytes_read = 0;
  std::string transport;  ///< "mpi", "nccl", "gloo", or "none" if no weights were sent.

  /// The longest that any rank spent on each. Reading, exchange and placing overlap.
  std::map<std::string, double> phases;

  /// The rank that worked longest, waits for other ranks aside, and what took most of its time.
  int slowest_rank = 0;
  std::string slowest_phase;

  std::vector<RankReport> ranks;
  std::vector<std::string> warnings;

  /// Whether a transfer took the schedule of an earlier one.
  bool reused_schedule = false;
};

/// What `--report` writes.
std::string to_json(const Report& report);

}  // namespace tpload
