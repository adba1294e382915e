#include "cli/console.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "core/json.h"
#include "operations/doctor/checkup.h"

namespace tpload {
namespace {

/// One entry of the table, which is null in JSON and a dash in text where nothing is known.
struct Cell {
  Trait trait;
  std::string heading;
  std::string key;
  Json value;
  std::string text;
};

Cell text_cell(Trait trait, const char* heading, const char* key, const std::string& text) {
  return {trait, heading, key, text.empty() ? Json() : Json(text), printable(text)};
}

Cell speed_cell(Trait trait, std::string heading, const char* key, const Speed& speed) {
  return {trait, std::move(heading), key,
          speed.bytes > 0 ? Json(static_cast<int64_t>(speed.rate())) : Json(),
          fixed_point(speed.rate() / 1e9, 2) + " GB/s"};
}

std::string device_of(const RankCheckup& rank) {
  return rank.equipment.gpu < 0 ? "cpu" : cat("cuda:", rank.equipment.gpu);
}

std::vector<Cell> cells_of(const Checkup& checkup, const RankCheckup& rank) {
  // The start of a UUID tells cards apart where every rank calls its own cuda:0.
  const std::string card = cat(device_of(rank), ' ', printable(rank.gpu_model), ' ',
                               rank.equipment.gpu_uuid.substr(0, 12));
  return {
      {Trait::cpus, "CPUs", "cpus", rank.cpus, cat(rank.cpus)},
      {Trait::gpu, "GPU", "gpu", rank.equipment.gpu < 0 ? Json() : Json(rank.gpu_model), card},
      {Trait::free_memory, "free", "free_bytes", rank.free_bytes,
       format_byte_size(rank.free_bytes)},
      text_cell(Trait::cuda, "CUDA", "cuda", rank.cuda),
      text_cell(Trait::nccl, "NCCL", "nccl", rank.nccl),
      text_cell(Trait::mpi, "MPI", "mpi", rank.mpi),
      {Trait::files, "files", "files_seen", rank.files_seen < 0 ? Json() : Json(rank.files_seen),
       cat(rank.files_seen, " of ", checkup.files)},
      speed_cell(Trait::read, "read", "read_rate", rank.read),
      speed_cell(Trait::exchange,
                 checkup.transport == "none" ? "exchange" : "exchange (" + checkup.transport + ")",
                 "exchange_rate", rank.exchange)};
}

/// What `plan` asks for: the slowest node's rate, and that of all nodes together.
struct ReadRates {
  double node = 0;
  double total = 0;
};

/// All ranks read at once, so their rates add up.
std::optional<ReadRates> read_rates(const Checkup& checkup) {
  std::map<std::string, double> by_host;
  for (const RankCheckup& rank : checkup.ranks) {
    if (rank.read.bytes > 0) by_host[rank.host] += rank.read.rate();
  }
  if (by_host.empty()) return std::nullopt;
  ReadRates rates{by_host.begin()->second};
  for (const auto& [host, rate] : by_host) rates = {std::min(rates.node, rate), rates.total + rate};
  return rates;
}

std::string checkup_text(const Checkup& checkup) {
  Table table{{"rank", "host"}};
  for (int rank = 0; rank < std::ssize(checkup.ranks); ++rank) {
    std::vector<std::string> row{cat(rank), printable(checkup.ranks[rank].host)};
    for (const Cell& cell : cells_of(checkup, checkup.ranks[rank])) {
      if (rank == 0) table.front().push_back(cell.heading);
      row.push_back(cat(cell.value.is_null() ? "-" : cell.text,
                        checkup.marks.contains({rank, cell.trait}) ? " *" : ""));
    }
    table.push_back(std::move(row));
  }
  std::string text = format_table(table) + '\n';
  if (const auto rates = read_rates(checkup)) {
    text += cat("For plan: --node-read-rate ", fixed_point(rates->node / 1e6, 3),
                "MB/s --total-read-rate ", fixed_point(rates->total / 1e6, 3), "MB/s\n");
  }
  for (const std::string& error : checkup.errors) text += cat("* error: ", error, '\n');
  for (const std::string& warning : checkup.warnings) text += cat("* ", warning, '\n');
  return checkup.errors.empty() ? text + "Found nothing that would stop a load\n" : text;
}

std::string checkup_json(const Checkup& checkup) {
  Json ranks = Json::array();
  for (int rank = 0; rank < std::ssize(checkup.ranks); ++rank) {
    const RankCheckup& found = checkup.ranks[rank];
    const std::string& uuid = found.equipment.gpu_uuid;
    Json row{{"rank", rank},
             {"host", found.host},
             {"device", device_of(found)},
             {"gpu_uuid", uuid.empty() ? Json() : Json(uuid)}};
    Json marked = Json::array();
    for (const Cell& cell : cells_of(checkup, found)) {
      row[cell.key] = cell.value;
      if (checkup.marks.contains({rank, cell.trait})) marked.push_back(cell.key);
    }
    row["marked"] = std::move(marked);
    ranks.push_back(std::move(row));
  }
  const auto rates = read_rates(checkup);
  return dump_json({{"ok", checkup.errors.empty()},
                    {"files", checkup.files < 0 ? Json() : Json(checkup.files)},
                    {"transport", checkup.transport},
                    {"node_read_rate", rates ? Json(static_cast<int64_t>(rates->node)) : Json()},
                    {"total_read_rate", rates ? Json(static_cast<int64_t>(rates->total)) : Json()},
                    {"errors", checkup.errors},
                    {"warnings", checkup.warnings},
                    {"ranks", std::move(ranks)}}) +
         '\n';
}

void print_checkup(const Command& command, const Job& job, const Checkup& checkup) {
  if (job.rank() != 0 || checkup.ranks.empty()) return;
  print_result(command.flag("json") ? checkup_json(checkup) : checkup_text(checkup));
}

void run_doctor(const Command& command, Job& job) {
  Checkup checkup;
  try {
    examine(job, command.checkpoint, command.options, checkup);
  } catch (const Error& error) {
    // What was found before the job broke is what the user came for.
    checkup.errors.emplace_back(error.what());
    print_checkup(command, job, checkup);
    throw;
  }
  print_checkup(command, job, checkup);
  job.barrier();
  if (checkup.errors.empty()) return;
  throw failure(first_of_errors(checkup.errors.front(), checkup.errors.size()));
}

}  // namespace

Subcommand doctor_subcommand() {
  return {.name = "doctor",
          .purpose = "Check each rank's GPU, storage and network, and mark the odd one out",
          .examples = "  srun --mpi=pmix -N 2 --ntasks-per-node 8 tpload doctor Llama-3.1-70B/\n",
          .needs_checkpoint = false,
          .takes = options_named({"model", "device", "gpu", "timeout"}),
          .own_options = {{"json", "", "Print JSON"}},
          .default_timeout = 60,
          .run_in_job = run_doctor};
}

}  // namespace tpload
