#include "checkpoint/adapter_merge.h"

#include <set>

#include "checkpoint/adapter_targets.h"
#include "checkpoint/model_config.h"
#include "checkpoint/overlay.h"
#include "checkpoint/patching.h"
#include "core/errors.h"

namespace tpload {
namespace {

class AdapterMerger {
 public:
  AdapterMerger(const Adapter& adapter, const std::string& path, Checkpoint& checkpoint)
      : adapter_(adapter),
        path_(path),
        checkpoint_(checkpoint),
        targets_(checkpoint, adapter.changes) {}

  void run() {
    for (const TensorChange& change : adapter_.changes) {
      within([&] { return "tensor " + in_quotes(change.name); },
             [&] {
               for (const Patch& patch : targets_.patches_of(change)) apply(change, patch);
             });
    }
    if (!checkpoint_.model) follow_unseen_tie();
    if (is_untied_) declare_untied(checkpoint_.config);
    warn(adapter_.unknown_keys, "has unknown keys in its config, which are off");
    warn(shared_,
         "changes tied weights, and so their whole tie, as peft's merge does; the result "
         "differs from the model as trained");
    warn(discarded_, "has its own copy of these, which replaces an earlier adapter's change");
  }

 private:
  using Kind = TensorChange::Kind;
  using Patch = AdapterTargets::Patch;

  void apply(const TensorChange& change, const Patch& patch) {
    if (targets_.is_quantized(patch))
      throw refusal("it is quantised in the base; merge the adapter into an unquantised base");
    if (change.kind == Kind::own_copy && !adapter_.keeps_ties) is_untied_ |= targets_.untie(patch);
    LogicalTensor* tensor = targets_.find(patch);
    if (tensor == nullptr && change.kind == Kind::own_copy) return targets_.add(patch, change);
    if (tensor == nullptr) {
      throw failure("the adapter changes it, and the base has no such tensor; ",
                    checkpoint_.model ? "load the base that it was trained on"
                                      : no_architecture_advice(checkpoint_));
    }
    const bool is_copied = change.kind != Kind::addition && tensor->dtype == change.dtype;
    if (!is_copied && !(is_castable(tensor->dtype) && is_castable(change.dtype))) {
      throw refusal("it is ", tensor->dtype, " in the base, and ", change.dtype,
                    " in the adapter; merge the adapter into an unquantised base");
    }
    if (change.kind == Kind::addition) return add(change, patch, *tensor);
    for (const Piece& piece : patch.pieces) {
      if (overwrite_box(*tensor, piece)) discarded_.insert(change.name);
    }
  }

  void add(const TensorChange& change, const Patch& patch, LogicalTensor& tensor) {
    if (!tensor.ties.empty()) {
      if (!adapter_.keeps_ties) shared_.insert(change.name);
      // The file holds the one change under each name of the tie.
      const int first = ties_changed_.try_emplace(tensor.rule, patch.rule).first->second;
      if (adapter_.keeps_ties && first != patch.rule) return;
    }
    for (const Piece& piece : patch.pieces) add_to_box(tensor, piece);
  }

  /// Without an architecture, only the config tells of a tie. These two names are peft's own guess.
  void follow_unseen_tie() {
    const auto is_copied = [&](std::string_view ending) {
      return std::ranges::any_of(adapter_.changes, [&](const TensorChange& change) {
        return change.kind == Kind::own_copy && change.name.ends_with(ending);
      });
    };
    if (adapter_.keeps_ties) return;
    is_untied_ = is_copied("lm_head.weight");
    if (!is_untied_ && checkpoint_.config.find(kTieKey) == true &&
        is_copied("embed_tokens.weight")) {
      throw refusal("its copy of the embedding ends the tie with a head that tpload cannot name: ",
                    no_architecture_advice(checkpoint_));
    }
  }

  void warn(const auto& names, const char* text) {
    if (names.empty()) return;
    checkpoint_.overlay_warnings.push_back(
        cat("the adapter ", printable(path_), ' ', text, ": ", printable(join(names, ", ", 4))));
  }

  const Adapter& adapter_;
  const std::string& path_;
  Checkpoint& checkpoint_;
  AdapterTargets targets_;
  bool is_untied_ = false;
  std::map<int, int> ties_changed_;  ///< By a tie's first rule: the member that was added to first.
  std::set<std::string> shared_;
  std::set<std::string> discarded_;
};

}  // namespace

void merge_adapter(Storage& storage, const std::string& path, Checkpoint& checkpoint) {
  const Adapter adapter = read_adapter(storage, path, static_cast<int>(checkpoint.files.size()),
                                       checkpoint.config.model_type());
  AdapterMerger(adapter, path, checkpoint).run();
  for (const SourceFile& file : adapter.files) {
    checkpoint.files.push_back(file);
    std::erase_if(checkpoint.other_sets, [&](const std::string& name) {
      return path_join(checkpoint.folder, name) == file.path;
    });
  }
  std::ranges::copy(adapter.skipped, std::back_inserter(checkpoint.skipped));
  checkpoint.recorded_digests.clear();
  sort_by_rule(checkpoint.tensors);
}

}  // namespace tpload
