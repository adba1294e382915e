#include "pipeline/opened.h"

#include "formats/checkpoint_path.h"
#include "pipeline/agreement.h"
#include "pipeline/option_table.h"
#include "pipeline/output_path.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

/// `path` is empty for a transfer.
Hardware agree(Job& job, const std::optional<std::string>& path, const Options& options,
               const Opening& opening) {
  validate(options);
  if (job.rank() == 0) {
    require_output_path("--trace", options.trace, path.value_or(""), options,
                        opening.output_folder);
  }
  if (path) require_same_options(job, options);
  Hardware hardware = choose_hardware(job, device_settings(options), opening.caller);
  job.enter("open");
  return hardware;
}

}  // namespace

Opened::Opened(Job& job, const std::string& path, const Options& options, const Opening& opening)
    : hardware(agree(job, path, options, opening)),
      journal{.warnings = hardware.warnings, .trace_path = options.trace},
      storage(job, resolve_checkpoint_path(path)),
      shared_checkpoint(std::make_shared<Checkpoint>(
          open_checkpoint(storage, storage.path(), open_settings(options), opening.choose_layout))),
      mover(job, storage, checkpoint.files, hardware, move_settings(options), journal.timeline) {
  std::ranges::move(warnings_of(checkpoint), std::back_inserter(journal.warnings));
  journal.timeline.add("open", journal.started_at);
  job.enter("plan");
}

Opened::Opened(Job& job, const Offer& offer, std::optional<Inventory>& inventory,
               const Options& options, const Opening& opening)
    : hardware(agree(job, std::nullopt, options, opening)),
      journal{.warnings = hardware.warnings, .trace_path = options.trace},
      storage(job, ""),
      shared_checkpoint((inventory
                             ? *inventory
                             : inventory.emplace(job, offer, options.layout, opening.choose_layout))
                            .checkpoint),
      mover(job, inventory->own_file(offer), checkpoint.files, inventory->holders, hardware,
            move_settings(options), journal.timeline) {
  if (!checkpoint.misfit.empty()) journal.warnings.push_back(misfit_warning(checkpoint));
  journal.timeline.add("open", journal.started_at);
  job.enter("plan");
}

}  // namespace tpload
