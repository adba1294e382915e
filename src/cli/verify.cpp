#include "operations/verify/verify.h"

#include "cli/console.h"
#include "cli/subcommand.h"
#include "core/errors.h"
#include "core/json.h"

namespace tpload {
namespace {

Json findings_json(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const auto& [kind, tensor, message, difference] : findings) {
    Json& item = list.emplace_back(Json{
        {"kind", kind}, {"tensor", tensor.empty() ? Json() : Json(tensor)}, {"message", message}});
    if (!difference) continue;
    item["differing_elements"] = difference->elements;
    item["max_difference"] = difference->largest < 0 ? Json() : Json(difference->largest);
  }
  return list;
}

std::string verdict_json(const Verdict& verdict) {
  return dump_json({{"ok", verdict.errors.empty()},
                    {"tensors", verdict.tensors},
                    {"digests_checked", verdict.digests_checked},
                    {"errors", findings_json(verdict.errors)},
                    {"warnings", findings_json(verdict.warnings)}}) +
         '\n';
}

std::string verdict_text(const Verdict& verdict, bool compares) {
  std::string text;
  for (const Finding& error : verdict.errors) text += error.message + '\n';
  if (!text.empty()) return text;
  const std::string tensors = counted(verdict.tensors, "tensor");
  if (compares) return cat("Both hold the same ", tensors, ", bit for bit\n");
  return cat(
      "Checked ", tensors, "; ",
      verdict.digests_checked == 0
          ? "there are no recorded digests to compare them with"
          : cat("compared with ", counted(verdict.digests_checked, "recorded digest"),
                ", all is whole"),
      verdict.warnings.empty() ? "" : cat("; ", counted(std::ssize(verdict.warnings), "warning")),
      '\n');
}

void run_verify(const Command& command, Job& job) {
  const std::string& other = command.second_argument;
  Verdict verdict = other.empty()
                        ? verify_checkpoint(job, command.checkpoint, command.options)
                        : compare_checkpoints(job, command.checkpoint, other, command.options);
  if (command.flag("strict"))
    std::ranges::move(std::exchange(verdict.warnings, {}), std::back_inserter(verdict.errors));
  job.enter("finish");
  if (job.rank() == 0) {
    clear_progress();
    for (const Finding& warning : verdict.warnings) print_warning(warning.message);
    print_result(command.flag("json") ? verdict_json(verdict)
                                      : verdict_text(verdict, !other.empty()));
  }
  job.barrier();
  if (verdict.errors.empty()) return;
  throw failure(other.empty()
                    ? ""
                    : cat(printable(command.checkpoint), " and ", printable(other), " differ: "),
                first_of_errors(verdict.errors.front().message, verdict.errors.size()));
}

}  // namespace

Subcommand verify_subcommand() {
  return {
      .name = "verify",
      .purpose = "Check a checkpoint's weights, or compare them with another's",
      .examples =
          "  tpload verify llama-tp8/ --strict\n"
          "  tpload verify Meta-Llama-3-8B/ llama-hf/\n",
      .second_argument = {{"OTHER", "A checkpoint in any format, to compare with", false}},
      .takes = options_named({"model", "adapter", "device", "staging", "timeout", "io", "threads"}),
      .own_options = {{"strict", "", "Fail on warnings too"}, {"json", "", "Print JSON"}},
      .run_in_job = run_verify};
}

}  // namespace tpload
