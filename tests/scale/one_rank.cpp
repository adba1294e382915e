// Prints, as JSON, what one rank of a job spends before its first read.
//
//   one_rank set-up FOLDER RANKS RANKS_PER_NODE   node N has the checkpoint at FOLDER/N
//   one_rank plan CKPT TP PP DP [expert-parallel]

#include <iostream>
#include <thread>

#include "crowd.h"
#include "pipeline/pipeline.h"
#include "pipeline/settings.h"
#include "replay.h"
#include "schedule/exchange_gain.h"

namespace tpload {
namespace {

std::string cost_json(const Cost& cost) {
  return cat(R"({"cpu_seconds": )", cost.cpu_seconds, R"(, "allocated": )", cost.allocated,
             R"(, "peak": )", cost.peak, '}');
}

/// Every rank is real, and is a thread: it joins the job, opens the checkpoint with the others, and
/// agrees with them on the placement. Then rank 0 does so again, alone, in a replay.
std::string measure_set_up(const std::string& folder, int ranks, int ranks_per_node) {
  constexpr double kTimeout = 3600;
  Options options;
  options.dp = ranks;
  options.device = DeviceKind::cpu;
  options.threads = 1;
  std::vector<Mailbox> boxes(ranks);
  std::vector<Cost> costs(ranks);
  std::vector<std::string> errors(ranks);
  const auto be_rank = [&](int rank, std::unique_ptr<Peers> peers) {
    start_meter();
    Job job(std::move(peers), kTimeout, {});
    try {
      job.run([&] {
        const Pipeline pipeline(job, cat(folder, '/', rank / ranks_per_node), options);
        costs[rank] = read_meter();
      });
    } catch (const Error& error) {
      errors[rank] = error.what();
    }
  };
  Recording recording;
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    std::unique_ptr<Peers> peers = std::make_unique<CrowdPeers>(boxes, rank);
    if (rank == 0) peers = std::make_unique<RecordingPeers>(std::move(peers), recording);
    threads.emplace_back(be_rank, rank, std::move(peers));
  }
  threads.clear();
  const Cost among_threads = costs.front();
  if (errors.front().empty()) be_rank(0, std::make_unique<ReplayPeers>(recording, ranks));
  if (!errors.front().empty()) throw failure(errors.front());
  return cat(R"({"rank 0": )", cost_json(costs.front()), R"(, "rank 0 with its waiting": )",
             cost_json(among_threads), R"(, "last rank": )", cost_json(costs.back()), '}');
}

/// Placing and planning need no other rank. These are the last one's, for a GPU. It opens the
/// checkpoint alone, so it parses all the headers that a job's ranks would share out.
std::string measure_planning(const std::string& path, const Mesh& mesh, bool expert_parallel) {
  PlaceRequest request{{mesh.tp, mesh.pp, mesh.dp}, {.expert_parallel = expert_parallel}};
  LocalStorage storage;
  start_meter();
  const Checkpoint checkpoint = open_checkpoint(storage, path, {});
  const Cost opening = read_meter();

  start_meter();
  const Placement placement = place(checkpoint, request, mesh.size());
  const Cost placing = read_meter();
  const std::vector<Pass> passes = passes_of(placement);
  const PlanRequest planned =
      passes.front().request(blank_request(move_settings({}), mesh,
                                           std::vector<FileTraits>(checkpoint.files.size()), false),
                             checkpoint, placement);
  exchange_repays_nccl_start(planned);
  job_bytes_to_read(planned);
  const Plan plan = make_plan(planned, mesh.size() - 1);
  const Cost planning = read_meter();
  return cat(R"({"open": )", cost_json(opening), R"(, "place": )", cost_json(placing),
             R"(, "place and plan": )", cost_json(planning), '}');
}

std::string measure(const std::vector<std::string>& words) {
  const auto number = [&](int index) { return std::stoi(words.at(index)); };
  if (words.size() == 4 && words[0] == "set-up") {
    return measure_set_up(words[1], number(2), number(3));
  }
  if (words.size() >= 5 && words[0] == "plan") {
    return measure_planning(words[1], {number(2), number(3), number(4)},
                            words.back() == "expert-parallel");
  }
  throw refusal("tests/scale/one_rank.cpp gives the usage");
}

}  // namespace
}  // namespace tpload

int main(int argc, char** argv) {
  try {
    std::cout << tpload::measure({argv + 1, argv + argc}) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
