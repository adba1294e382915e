#include "operations/load/load.h"

#include <filesystem>

#include "core/address.h"
#include "core/errors.h"
#include "pipeline/agreement.h"
#include "pipeline/pipeline.h"

namespace tpload {
namespace {

/// The process may change its working folder before it saves.
void make_paths_absolute(Checkpoint& checkpoint) {
  std::error_code error;
  const std::filesystem::path here = std::filesystem::current_path(error);
  const auto make_absolute = [&](std::string& path) {
    if (!is_address(path)) path = here / path;
  };
  make_absolute(checkpoint.folder);
  for (SourceFile& file : checkpoint.files) make_absolute(file.path);
}

}  // namespace

Loaded load_weights(Job& job, const std::string& path, const Options& options,
                    const Caller& caller) {
  require_same_call(job, "load");
  Pipeline pipeline(job, path, options, {.caller = caller});
  pipeline.run();
  Loaded loaded{.report = pipeline.report(), .device_map = pipeline.device_map()};
  Origin origin{.rank = job.rank(), .gpu = pipeline.own_gpu(), .checked = pipeline.checks()};
  loaded.tensors.reserve(pipeline.held().size());
  for (const HeldTensor& held : pipeline.held()) {
    const LogicalTensor& stored = pipeline.checkpoint().tensors[held.index];
    const auto& [base, view] = held.memory;
    loaded.tensors.push_back({{stored.name}, {view.dtype, view.box.shape}, {base, held.owner}});
    for (const auto& tie : stored.ties) loaded.tensors.back().names.push_back(tie.name);
    origin.held.push_back(held.index);
  }
  pipeline.hand_over(origin.checkpoint, origin.placement);
  make_paths_absolute(origin.checkpoint);
  loaded.origin = std::make_shared<const Origin>(std::move(origin));
  return loaded;
}

Filled fill_recipient(Job& job, const std::string& path, const Options& options,
                      const Recipient& recipient, const Caller& caller) {
  require_same_call(job, "load_into");
  Pipeline pipeline(job, path, options, {.caller = caller}, &recipient);
  pipeline.run();
  return filled_by(pipeline);
}

Filled filled_by(Pipeline& pipeline) {
  const Fitting& fitting = pipeline.fitting();
  return {pipeline.report(), fitting.fillings(), fitting.matching().missing,
          fitting.matching().unexpected, pipeline.device_map()};
}

LoadSummary load_and_save(Job& job, const std::string& path, const Options& options,
                          const std::string& folder, bool force) {
  if (job.broadcast(folder) != folder)
    throw refusal("--save differs from rank 0's; give every rank the same");
  std::optional<OutputFolder> output;
  if (!folder.empty()) output.emplace(job, folder, force);
  Pipeline pipeline(job, path, options, {.output_folder = folder});
  const Checkpoint& checkpoint = pipeline.checkpoint();
  const Placement& placement = pipeline.placement();
  if (output) require_saveable(checkpoint, placement, *output);
  // That finds damage before anything is written.
  if (output && !checkpoint.recorded_digests.empty()) pipeline.insist_on_check();
  pipeline.run();
  std::vector<std::string> of_saving;
  if (output) {
    of_saving = save_ranks(job, checkpoint, placement, pipeline.held(), pipeline.checks(),
                           options.staging, *output);
  }
  Report report = pipeline.report();
  std::ranges::move(of_saving, std::back_inserter(report.warnings));
  return {std::move(report), placement.mesh, checkpoint.saved_tp, std::ssize(placement.tensors),
          placement.model_dtype};
}

}  // namespace tpload
