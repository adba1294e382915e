#include "pipeline/fitting/model_layout.h"

#include "checkpoint/layout.h"
#include "job/gather.h"
#include "pipeline/fitting/stored_names.h"

namespace tpload {
namespace {

/// As transformers saves a model, and as its versions hold one in memory.
std::vector<std::string> transformers_layouts(const Architecture& architecture) {
  std::vector<std::string> layouts{"hf"};
  for (const auto& [name, spec] : architecture.layouts) {
    if (name.starts_with("hf") && name.ends_with("_module")) layouts.push_back(name);
  }
  return layouts;
}

}  // namespace

std::optional<std::string> better_layout(Job& job, const Checkpoint& checkpoint,
                                         const Recipient& recipient) {
  if (!checkpoint.model) return std::nullopt;
  const std::vector<std::string> layouts = transformers_layouts(checkpoint.model->architecture);
  const bool is_readable = std::ranges::count(layouts, checkpoint.layout) > 0;
  if (recipient.adapts_alone) return is_readable ? std::nullopt : std::optional(layouts.front());
  const StoredNames stored(checkpoint, recipient.base_prefix);

  // Another layout may use transformers' names for tensors that it holds differently.
  const bool is_foreign = !recipient.base_prefix.empty() && !is_readable;
  const auto score = [&](const std::string& layout) -> int64_t {
    std::unordered_set<std::string> names;
    for (const LayoutTensor& tensor : build_layout(*checkpoint.model, layout).tensors)
      names.insert(tensor.described.name);
    return std::ranges::count_if(
        recipient.slots, [&](const Slot& slot) { return stored.is_among(slot.name, names); });
  };
  std::vector<int64_t> scores{is_foreign ? 0 : score(checkpoint.layout)};
  for (const std::string& layout : layouts)
    scores.push_back(layout == checkpoint.layout ? 0 : score(layout));
  scores = sum_over_ranks(job, scores);
  const auto best = std::ranges::max_element(scores) - scores.begin();
  return best == 0 ? std::nullopt : std::optional(layouts[best - 1]);
}

}  // namespace tpload
