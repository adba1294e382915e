#include "checkpoint/overlay.h"

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "checkpoint/layout.h"
#include "checkpoint/model_config.h"
#include "checkpoint/quantization.h"
#include "core/errors.h"

namespace tpload {
namespace {

std::vector<Piece> summed(const std::vector<Piece>& base, const std::vector<Piece>& diff) {
  std::vector<Piece> sums;
  for (const Piece& below : base) {
    for (const Piece& above : diff) {
      const auto common = intersect(below.view.box, above.view.box);
      if (!common) continue;
      Piece sum{below.file, View::dense(*common, DType::float32, below.view.offset)};
      sum.terms = below.terms.empty() ? std::vector{below} : below.terms;
      sum.terms.push_back(above);
      sums.push_back(std::move(sum));
    }
  }
  return sums;
}

Error mixed_quantization() {
  return refusal("it is not quantised as in the checkpoint below, whose scales would no longer ",
                 "fit; use checkpoints that are quantised alike");
}

void combine(LogicalTensor& base, const LogicalTensor& top, bool is_diff) {
  if (base.shape != top.shape) {
    throw failure("it has shape ", top.shape, ", and ", base.shape,
                  " in the checkpoint below; they are different models");
  }
  if (!is_diff) {
    const bool alike =
        base.dtype == top.dtype || (is_castable(base.dtype) && is_castable(top.dtype));
    if (base.is_quantized_part && !alike) throw mixed_quantization();
    base.dtype = top.dtype;
    base.pieces = top.pieces;
    base.spare_copies = top.spare_copies;
    return;
  }
  if (!is_castable(base.dtype) || !is_castable(top.dtype) || base.is_quantized_part) {
    throw refusal("a ", top.dtype, " diff cannot be added to a ", base.dtype,
                  " or quantised tensor; use an unquantised base");
  }
  base.pieces = summed(base.pieces, top.pieces);
  base.spare_copies.clear();
}

/// The overlay's model began as the base's, so only new companions can have changed it.
void require_same_rules(const Model& base, const Model& top) {
  if (top.tensors.size() == base.tensors.size()) return;
  std::size_t added = 0;
  while (added < base.tensors.size() && top.tensors[added].name == base.tensors[added].name)
    ++added;
  throw refusal("tensor ", in_quotes(top.tensors[added].name),
                ": it is quantised, and the checkpoint below is not; ",
                "use checkpoints that are quantised alike");
}

/// New quantised values need their own scales and zero points. Those of activations may stay.
void require_own_companions(const Checkpoint& checkpoint, int first_new_file) {
  const auto is_new = [&](const LogicalTensor& tensor) {
    return !tensor.pieces.empty() && tensor.pieces.front().file >= first_new_file;
  };
  std::unordered_set<std::string> requantized;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (is_new(tensor) && !is_castable(tensor.dtype))
      requantized.insert(as_companion(checkpoint, tensor).weight);
  }
  if (requantized.empty()) return;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    const auto [weight, leaf] = as_companion(checkpoint, tensor);
    const bool scales_activations = leaf.ends_with("_scale") && !leaf.starts_with("weight");
    if (is_new(tensor) || leaf.empty() || scales_activations || !requantized.contains(weight))
      continue;
    throw refusal("it replaces a quantised weight, but not ", in_quotes(tensor.name),
                  ", which would no longer fit; add that tensor to it");
  }
}

class Overlayer {
 public:
  explicit Overlayer(Checkpoint& base)
      : base_(base), ruled_(base.model ? base.model->tensors.size() : 0, -1) {
    for (int i = 0; i < std::ssize(base.tensors); ++i) {
      const LogicalTensor& tensor = base.tensors[i];
      (tensor.rule < 0 ? unruled_[without_wrappers(tensor.name)] : ruled_[tensor.rule]) = i;
    }
  }

  /// Members that the overlay stores apart load apart, each on top of the shared base.
  void untie(int rule) {
    const int first = base_.model->tensors[rule].tied_to;
    if (ruled_[rule] >= 0 || first < 0 || ruled_[first] < 0) return;
    auto& ties = base_.tensors[ruled_[first]].ties;
    const auto tie = std::ranges::find(ties, rule, &LogicalTensor::Tie::rule);
    if (tie == ties.end()) return;
    LogicalTensor apart = base_.tensors[ruled_[first]];
    apart.name = tie->name;
    apart.rule = rule;
    apart.ties.clear();
    ties.erase(tie);
    append(std::move(apart));
  }

  void apply(LogicalTensor tensor, bool is_diff) {
    // What the overlay stores once also goes to the members that the base stores apart.
    for (const LogicalTensor::Tie& tie : std::exchange(tensor.ties, {})) {
      if (ruled_[tie.rule] >= 0) {
        combine(base_.tensors[ruled_[tie.rule]], tensor, is_diff);
      } else {
        tensor.ties.push_back(tie);
      }
    }
    if (const int below = find(tensor); below >= 0)
      return combine(base_.tensors[below], tensor, is_diff);
    if (is_castable(tensor.dtype) && has_companions_below(tensor.rule)) throw mixed_quantization();
    tensor.is_added_by_overlay = tensor.rule < 0;
    append(std::move(tensor));
  }

  /// Whether the tensor has a place in the checkpoint below, or in its architecture.
  bool knows(const LogicalTensor& tensor) const { return tensor.rule >= 0 || find(tensor) >= 0; }

  void list_missing() {
    if (base_.missing.empty()) return;
    base_.missing.clear();
    for (const LayoutTensor& tensor : build_layout(base_.model.value(), base_.layout).tensors) {
      if (tensor.described.is_required() && ruled_[tensor.parts.front().source] < 0)
        base_.missing.push_back(tensor.described.name);
    }
  }

 private:
  int find(const LogicalTensor& tensor) const {
    if (tensor.rule >= 0) return ruled_[tensor.rule];
    const auto found = unruled_.find(without_wrappers(tensor.name));
    return found == unruled_.end() ? -1 : found->second;
  }

  bool has_companions_below(int rule) const {
    if (rule < 0 || rule + 1 == std::ssize(ruled_)) return false;
    const std::vector<ModelTensor>& described = base_.model->tensors;
    return !described[rule].companion && described[rule + 1].companion;
  }

  void append(LogicalTensor tensor) {
    if (tensor.rule >= 0) ruled_[tensor.rule] = static_cast<int>(base_.tensors.size());
    base_.tensors.push_back(std::move(tensor));
  }

  Checkpoint& base_;
  std::vector<int> ruled_;  ///< For each rule, an index into the base's tensors, or -1.
  std::unordered_map<std::string, int> unruled_;
};

}  // namespace

void apply_overlay(Checkpoint& base, Checkpoint top, bool is_diff) {
  if (base.model) require_same_rules(*base.model, top.model.value());
  const int first_file = static_cast<int>(base.files.size());
  base.files.insert(base.files.end(), top.files.begin(), top.files.end());
  base.skipped.insert(base.skipped.end(), top.skipped.begin(), top.skipped.end());
  base.recorded_digests.clear();
  Overlayer overlayer(base);
  const auto is_known = [&](const LogicalTensor& tensor) { return overlayer.knows(tensor); };
  if (!top.tensors.empty() && std::ranges::none_of(top.tensors, is_known)) {
    base.overlay_warnings.push_back(
        cat("the overlay in ", printable(top.folder), " changes no weight: its tensors, such as ",
            in_quotes(top.tensors.front().name), ", are only added under their own names"));
  }
  const auto has_ties = [](const LogicalTensor& tensor) { return !tensor.ties.empty(); };
  const bool had_ties = std::ranges::any_of(base.tensors, has_ties);
  for (const LogicalTensor& tensor : top.tensors) {
    if (tensor.rule >= 0) overlayer.untie(tensor.rule);
  }
  // The config's one key speaks for all ties, and those that remain are stored only once.
  if (had_ties && std::ranges::none_of(base.tensors, has_ties)) declare_untied(base.config);
  for (LogicalTensor& tensor : top.tensors) {
    for (Piece& piece : tensor.pieces) piece.file += first_file;
    for (Piece& piece : tensor.spare_copies) piece.file += first_file;
    within([&] { return "tensor " + in_quotes(tensor.name); },
           [&] { overlayer.apply(tensor, is_diff); });
  }
  require_own_companions(base, first_file);
  overlayer.list_missing();
  sort_by_rule(base.tensors);
}

void sort_by_rule(std::vector<LogicalTensor>& tensors) {
  // As unsigned, the -1 of a tensor without a rule comes last.
  std::ranges::stable_sort(
      tensors, {}, [](const LogicalTensor& tensor) { return static_cast<unsigned>(tensor.rule); });
}

}  // namespace tpload
