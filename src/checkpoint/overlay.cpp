#include "checkpoint/overlay.h"

#include <unordered_map>
#include <utility>

#include "checkpoint/bind.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// The same for a tensor in both checkpoints, whatever its wrappers.
std::string overlay_key(const Checkpoint& checkpoint, const std::string& name, int rule) {
  return rule < 0 ? without_wrappers(name) : checkpoint.model->tensors[rule].name;
}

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

void combine(LogicalTensor& base, LogicalTensor top, bool is_diff) {
  if (base.shape != top.shape) {
    throw failure("it has shape ", top.shape, ", and ", base.shape,
                  " in the checkpoint below; they are different models");
  }
  if (!is_diff) {
    base.dtype = top.dtype;
    base.pieces = std::move(top.pieces);
    base.spare_copies = std::move(top.spare_copies);
    return;
  }
  if (!is_castable(base.dtype) || !is_castable(top.dtype) || base.is_quantized_part) {
    throw refusal("a ", top.dtype, " diff cannot be added to a ", base.dtype,
                  " or quantised tensor; use an unquantised base");
  }
  base.pieces = summed(base.pieces, top.pieces);
  base.spare_copies.clear();
}

class Overlayer {
 public:
  explicit Overlayer(Checkpoint& base) : base_(base) {
    for (std::size_t i = 0; i < base.tensors.size(); ++i) {
      index_of_[overlay_key(base, base.tensors[i].name, base.tensors[i].rule)] = i;
    }
    for (int rule = 0; base.model && rule < std::ssize(base.model->tensors); ++rule) {
      rule_of_[base.model->tensors[rule].name] = rule;
    }
  }

  void apply(const Checkpoint& top, LogicalTensor tensor, bool is_diff) {
    const std::string key = overlay_key(top, tensor.name, tensor.rule);
    // What the overlay stores once also goes to the members that the base stores apart.
    for (const LogicalTensor::Tie& tie : std::exchange(tensor.ties, {})) {
      if (const auto apart = index_of_.find(overlay_key(top, tie.name, tie.rule));
          apart != index_of_.end()) {
        combine(base_.tensors[apart->second], tensor, is_diff);
      } else {
        tensor.ties.push_back(tie);
      }
    }
    if (const auto below = index_of_.find(key); below != index_of_.end()) {
      return combine(base_.tensors[below->second], std::move(tensor), is_diff);
    }
    if (tensor.rule >= 0 && !rule_of_.contains(key))
      throw refusal("it is quantised, and the checkpoint below is not");
    if (tensor.rule >= 0) tensor.rule = rule_of_.at(key);
    for (auto& tie : tensor.ties) tie.rule = rule_of_.at(overlay_key(top, tie.name, tie.rule));
    std::erase_if(base_.missing,
                  [&](const std::string& name) { return has_components(tensor.name, name); });
    base_.tensors.push_back(std::move(tensor));
  }

  /// Members that the overlay stores apart load apart, each on top of the shared base.
  void untie(const std::string& key) {
    const auto rule = rule_of_.find(key);
    if (rule == rule_of_.end() || index_of_.contains(key)) return;
    const int first = base_.model->tensors[rule->second].tied_to;
    const auto owner =
        first < 0 ? index_of_.end() : index_of_.find(base_.model->tensors[first].name);
    if (owner == index_of_.end()) return;
    auto& ties = base_.tensors[owner->second].ties;
    const auto tie = std::ranges::find(ties, rule->second, &LogicalTensor::Tie::rule);
    if (tie == ties.end()) return;
    LogicalTensor apart = base_.tensors[owner->second];
    apart.name = tie->name;
    apart.rule = tie->rule;
    apart.ties.clear();
    ties.erase(tie);
    index_of_[key] = base_.tensors.size();
    base_.tensors.push_back(std::move(apart));
  }

 private:
  Checkpoint& base_;
  std::unordered_map<std::string, std::size_t> index_of_;
  std::unordered_map<std::string, int> rule_of_;
};

}  // namespace

void apply_overlay(Checkpoint& base, Checkpoint top, bool is_diff) {
  const int first_file = static_cast<int>(base.files.size());
  base.files.insert(base.files.end(), top.files.begin(), top.files.end());
  base.skipped.insert(base.skipped.end(), top.skipped.begin(), top.skipped.end());
  base.recorded_digests.clear();
  Overlayer overlayer(base);
  for (const LogicalTensor& tensor : top.tensors)
    overlayer.untie(overlay_key(top, tensor.name, tensor.rule));
  for (LogicalTensor& tensor : top.tensors) {
    for (Piece& piece : tensor.pieces) piece.file += first_file;
    for (Piece& piece : tensor.spare_copies) piece.file += first_file;
    within("tensor " + in_quotes(tensor.name),
           [&] { overlayer.apply(top, std::move(tensor), is_diff); });
  }
  std::ranges::stable_sort(base.tensors, {}, [](const LogicalTensor& tensor) {
    return static_cast<unsigned>(tensor.rule);
  });
}

}  // namespace tpload
