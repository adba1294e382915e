#include "checkpoint/adapter_targets.h"

#include <utility>

#include "checkpoint/quantization.h"
#include "core/errors.h"
#include "core/lists.h"

namespace tpload {
namespace {

std::string without_first_component(const std::string& name) {
  return name.substr(name.find('.') + 1);
}

void require_adapters_shape(const TensorChange& change, const Dims& shape) {
  if (change.shape == shape) return;
  const bool is_turned = shape.size() == 2 && change.shape == Dims{shape[1], shape[0]};
  throw failure("the adapter needs it in shape ", change.shape, ", and it has ", shape,
                is_turned ? "; correct fan_in_fan_out in adapter_config.json"
                          : "; load the base that it was trained on, with any added tokens");
}

}  // namespace

AdapterTargets::AdapterTargets(Checkpoint& checkpoint, const std::vector<TensorChange>& changes)
    : checkpoint_(checkpoint) {
  for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) index(i);
  if (!checkpoint.model) return;
  const auto names = transformed(changes, [](const TensorChange& each) { return &each.name; });
  finder_ = std::move(detect_layout(*checkpoint.model, names, "").finder);
  const bool ordered = has_ordered_groups(checkpoint.config);
  trained_ = build_layout(*checkpoint.model, finder_->layout(), ordered);
  loaded_ = build_layout(*checkpoint.model, checkpoint.layout, ordered);
}

void AdapterTargets::index(std::size_t position) {
  const LogicalTensor& tensor = checkpoint_.tensors[position];
  for (const LogicalTensor::Tie& tie : tensor.ties) ruled_[tie.rule] = position;
  if (tensor.rule >= 0) {
    ruled_[tensor.rule] = position;
    return;
  }
  const std::string name = without_wrappers(tensor.name);
  unruled_[name] = position;
  const auto [ending, is_new] = by_ending_.try_emplace(without_first_component(name), name);
  if (!is_new) ending->second.clear();
}

void AdapterTargets::append(LogicalTensor tensor) {
  checkpoint_.tensors.push_back(std::move(tensor));
  index(checkpoint_.tensors.size() - 1);
}

/// A model with a head has its base's tensors under a prefix, and either may be the one stored.
std::string AdapterTargets::stored_name(const std::string& name) const {
  std::string plain = without_wrappers(name);
  if (unruled_.contains(plain)) return plain;
  std::string bare = without_first_component(plain);
  if (bare.find('.') != std::string::npos && unruled_.contains(bare)) return bare;
  const auto longer = by_ending_.find(plain);
  return longer == by_ending_.end() || longer->second.empty() ? plain : longer->second;
}

std::vector<AdapterTargets::Patch> AdapterTargets::patches_of(const TensorChange& change) const {
  const int rule = finder_ ? finder_->find(change.name) : -1;
  if (rule < 0) {
    const Patch patch{-1, stored_name(change.name), change.pieces};
    const LogicalTensor* tensor = find(patch);
    if (tensor != nullptr && !is_quantized(patch)) require_adapters_shape(change, tensor->shape);
    return {patch};
  }
  const LayoutTensor& trained = trained_.holder_of(finder_->model_rule(rule));
  std::vector<Patch> patches;
  for (const LayoutTensor::Part& from : trained.parts) {
    const LayoutTensor& loaded = loaded_.holder_of(from.source);
    Patch& patch = patches.emplace_back(Patch{loaded.parts.front().source});
    if (is_quantized(patch)) continue;
    require_adapters_shape(change, trained.described.shape);
    for (const std::string& obstacle : {trained.obstacle, loaded.obstacle}) {
      if (!obstacle.empty()) throw refusal(obstacle, "; load the base in transformers' layout");
    }
    for (const Piece& piece : change.pieces) {
      const auto source =
          moved_with_terms(piece, [&](const Piece& each) { return trained.to_source(from, each); });
      for (const LayoutTensor::Part& to : loaded.parts) {
        if (!source || to.source != from.source) continue;
        const auto place = [&](const Piece& each) { return loaded.from_source(to, each); };
        if (auto placed = moved_with_terms(*source, place))
          patch.pieces.push_back(std::move(*placed));
      }
    }
  }
  return patches;
}

LogicalTensor* AdapterTargets::find(const Patch& patch) const {
  const auto in = [&](const auto& positions, const auto& key) {
    const auto found = positions.find(key);
    return found == positions.end() ? nullptr : &checkpoint_.tensors[found->second];
  };
  return patch.rule >= 0 ? in(ruled_, patch.rule) : in(unruled_, patch.name);
}

bool AdapterTargets::is_quantized(const Patch& patch) const {
  if (const LogicalTensor* tensor = find(patch)) return tensor->is_quantized_part;
  const std::string& name =
      patch.rule < 0 ? patch.name : checkpoint_.model->tensors[patch.rule].name;
  return std::ranges::any_of(checkpoint_.tensors, [&](const LogicalTensor& tensor) {
    return tensor.is_quantized_part && as_companion(checkpoint_, tensor).weight == name;
  });
}

void AdapterTargets::add(const Patch& patch, const TensorChange& change) {
  LogicalTensor tensor{patch.name, change.dtype, change.shape};
  tensor.is_added_by_overlay = true;
  if (patch.rule >= 0) {
    const ModelTensor& described = loaded_.holder_of(patch.rule).described;
    int64_t elements = 0;
    for (const Piece& piece : patch.pieces) elements += piece.view.box.elements();
    if (elements != described.shape.product()) {
      throw refusal("it is only a part of ", in_quotes(described.name),
                    ", which the base lacks; load it with --layout hf");
    }
    tensor = described_tensor(described, described.name, change.dtype);
    tensor.rule = patch.rule;
    std::erase(checkpoint_.missing, described.name);
  }
  tensor.pieces = patch.pieces;
  append(std::move(tensor));
}

bool AdapterTargets::untie(const Patch& patch) {
  LogicalTensor* first = find(patch);
  if (first == nullptr || first->ties.empty()) return false;
  // The others are tied to the first, so without it they all stand alone.
  const auto stays = [&](const LogicalTensor::Tie& tie) {
    return first->rule != patch.rule && tie.rule != patch.rule;
  };
  std::vector<LogicalTensor> apart;
  for (const LogicalTensor::Tie& tie : std::exchange(first->ties, {})) {
    if (stays(tie)) {
      first->ties.push_back(tie);
      continue;
    }
    LogicalTensor& member = apart.emplace_back(*first);
    member.name = tie.name;
    member.rule = tie.rule;
    member.ties.clear();
  }
  for (LogicalTensor& member : apart) append(std::move(member));
  return true;
}

}  // namespace tpload
