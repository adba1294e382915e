#include "operations/save/reshard.h"

#include "cli/reporting.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {
namespace {

ReshardTarget reshard_target(const Command& command) {
  ReshardTarget target{.folder = command.second_argument, .force = command.flag("force")};
  if (const std::string to = command.text("to"); !to.empty()) {
    target.format = static_cast<ReshardTarget::Format>(
        within("--to", [&] { return choice_index(to, "ranks|hf|meta"); }));
  }
  if (const std::string size = command.text("max-shard-size"); !size.empty()) {
    if (target.format != ReshardTarget::Format::hf) throw refusal("--max-shard-size needs --to hf");
    target.max_shard_bytes = within("--max-shard-size", [&] { return parse_byte_size(size); });
    if (target.max_shard_bytes == 0) throw refusal("--max-shard-size must be above 0");
  }
  return target;
}

void run_reshard(const Command& command, Job& job) {
  const ReshardTarget target = reshard_target(command);
  require_report_path(command, job, target.folder);
  const Resharded result = reshard(job, command.checkpoint, command.options, target);
  finish_command(
      command, job, result.report,
      cat("Wrote ", counted(result.tensors, "tensor"), " for ", counted(result.mesh.size(), "rank"),
          " to ", printable(target.folder), ": ", format_byte_size(result.bytes), " in ",
          counted(result.files, "file"), ", ", fixed_point(result.report.seconds, 3), " s\n"));
}

}  // namespace

Subcommand reshard_subcommand() {
  return {
      .name = "reshard",
      .purpose = "Write a checkpoint in another sharding or format, in little memory",
      .examples =
          "  tpload reshard Llama-3.1-70B/ llama-tp8/ --tp 8 --pp 2 --layout vllm\n"
          "  tpload reshard Meta-Llama-3-8B/ llama-hf/ --to hf --max-shard-size 2GB\n"
          "  mpirun -np 2 tpload reshard llama-tp8/ llama-meta/ --to meta --tp 4\n",
      .second_argument = {{"OUT", "The folder to write"}},
      .takes =
          [](const OptionSpec& option) { return option.name != "verify" && option.name != "gpu"; },
      .own_options = {{"to", "ranks|hf|meta", "The format to write (default: ranks)"},
                      {"max-shard-size", "SIZE", "The most in a file of --to hf (default: 5GB)"},
                      {"force", "", "Replace a checkpoint in OUT, once the new one is whole"},
                      {"report", "FILE", "Write a JSON report here"}},
      .run_in_job = run_reshard};
}

}  // namespace tpload
