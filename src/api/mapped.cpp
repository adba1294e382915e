#include "api/mapped.h"

#include "api/matching.h"
#include "api/model_layout.h"
#include "api/stored_names.h"
#include "core/errors.h"

namespace tpload {
namespace {

void require_as_placed(const Slot& slot, const Placement& placement, int rank, std::size_t tensor) {
  if (!placement.holds(rank, tensor) || slot.region ||
      slot.shape != placement.shape(rank, tensor)) {
    throw refusal(in_quotes(slot.name), " is not what the device map and the mesh give this rank; ",
                  "for a model that is already divided, pass no device map");
  }
  const std::vector<std::string>& names = placement.tensors[tensor].names_on_disk;
  if (placement.home(rank, tensor) == Home::disk() && std::ranges::count(names, slot.name) == 0) {
    throw refusal(in_quotes(slot.name), " would be offloaded as ", in_quotes(names.at(0)),
                  ", where accelerate cannot find it; build the class that the checkpoint's ",
                  "architecture describes, or map nothing to disk");
  }
}

}  // namespace

Mapped load_mapped(Job& job, const std::string& path, const Options& options,
                   const Recipient& recipient, const Caller& caller) {
  Loader loader(job, path, options, layout_of_model(job, options, recipient), caller);
  Matching matching = match_slots(loader.source(), recipient);
  Mapped mapped{.missing = std::move(matching.missing),
                .unexpected = std::move(matching.unexpected)};
  const StoredNames names(loader.checkpoint(), recipient.base_prefix);
  for (std::size_t i = 0; i < recipient.slots.size(); ++i) {
    auto& source = mapped.sources.emplace_back();
    const std::optional<Content>& content = matching.contents[i];
    if (!content) continue;
    // Members of a tie that are stored apart have homes of their own.
    const std::size_t tensor = names.find(recipient.slots[i].name).value_or(content->tensor);
    require_as_placed(recipient.slots[i], loader.placement(), job.rank(), tensor);
    source.emplace(loader.checkpoint().tensors[tensor].name,
                   info(loader.placement().tensors[tensor].dtype).name);
  }
  job.barrier();
  mapped.loaded = load_weights(loader);
  return mapped;
}

}  // namespace tpload
