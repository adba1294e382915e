#include "checkpoint/relayout.h"

#include <array>
#include <set>
#include <unordered_set>

#include "checkpoint/layout.h"
#include "checkpoint/megatron_settings.h"
#include "checkpoint/quantization.h"
#include "checkpoint/rule_finder.h"
#include "core/errors.h"

namespace tpload {
namespace {

using PieceList = std::vector<Piece> LogicalTensor::*;
constexpr std::array<PieceList, 2> kPieceLists{&LogicalTensor::pieces,
                                               &LogicalTensor::spare_copies};

/// Takes each tensor apart into Hugging Face's, and puts those together again.
class Relayout {
 public:
  Relayout(Checkpoint& checkpoint, const std::string& layout)
      : checkpoint_(checkpoint),
        model_(checkpoint.model.value()),
        from_(build_layout(model_, checkpoint.layout, has_ordered_groups(checkpoint.config))),
        to_(build_layout(model_, layout, has_ordered_groups(checkpoint.config))),
        sources_(model_.tensors.size()) {}

  void run() {
    std::vector<LogicalTensor> unruled;
    for (LogicalTensor& tensor : checkpoint_.tensors) {
      if (tensor.rule < 0) {
        unruled.push_back(std::move(tensor));
      } else {
        within([&] { return context(tensor.name); }, [&] { take_apart(tensor); });
      }
    }
    checkpoint_.tensors.clear();
    for (const LayoutTensor& target : to_.tensors) {
      within([&] { return context(target.described.name); }, [&] { put_together(target); });
    }
    require_untouched(unruled);
    std::ranges::move(unruled, std::back_inserter(checkpoint_.tensors));
    checkpoint_.layout = to_.name;
  }

 private:
  std::string context(const std::string& name) const {
    return cat("--layout ", printable(to_.name), ": tensor ", in_quotes(name));
  }

  static void require_possible(const LayoutTensor& tensor) {
    if (!tensor.obstacle.empty()) throw refusal(tensor.obstacle, "; load it in its native layout");
  }

  void take_apart(const LogicalTensor& tensor) {
    const LayoutTensor& stored = from_.holder_of(tensor.rule);
    require_possible(stored);
    for (const LayoutTensor::Part& part : stored.parts) {
      std::optional<LogicalTensor>& source = sources_[part.source];
      if (!source)
        source = LogicalTensor{.dtype = tensor.dtype,
                               .ties = tensor.ties,
                               .is_quantized_part = tensor.is_quantized_part};
      for (const PieceList list : kPieceLists) {
        for (const Piece& piece : tensor.*list) {
          if (auto moved = stored.to_source(part, piece))
            ((*source).*list).push_back(std::move(*moved));
        }
      }
    }
  }

  void put_together(const LayoutTensor& target) {
    const auto is_stored = [&](const LayoutTensor::Part& part) {
      return sources_[part.source].has_value();
    };
    const auto stored = std::ranges::find_if(target.parts, is_stored);
    if (stored == target.parts.end()) return;
    require_possible(target);
    const LogicalTensor& first = *sources_[stored->source];
    LogicalTensor tensor = described_tensor(target.described, target.described.name, first.dtype);
    tensor.rule = target.parts.front().source;
    tensor.is_quantized_part = first.is_quantized_part;
    tensor.pieces.reserve(target.parts.size() * first.pieces.size());
    for (const auto& tie : first.ties)
      tensor.ties.push_back({to_.holder_of(tie.rule).described.name, tie.rule});
    for (const LayoutTensor::Part& part : target.parts) {
      const std::string& name = model_.tensors[part.source].name;
      if (!is_stored(part))
        throw refusal("it needs ", in_quotes(name), ", which the checkpoint lacks");
      const LogicalTensor& source = *sources_[part.source];
      if (source.dtype != tensor.dtype) {
        throw refusal("its part ", in_quotes(name), " is ", source.dtype, ", and another is ",
                      tensor.dtype, "; load it in its native layout");
      }
      const bool repeats = target.one_for_all && &part != &target.parts.front();
      for (const PieceList list : kPieceLists) {
        for (const Piece& piece : source.*list) {
          if (auto moved = target.from_source(part, piece))
            (repeats ? tensor.spare_copies : tensor.*list).push_back(std::move(*moved));
        }
      }
    }
    checkpoint_.tensors.push_back(std::move(tensor));
  }

  /// An adapter inside a module that is fused or reordered would no longer fit it.
  void require_untouched(const std::vector<LogicalTensor>& unruled) const {
    if (unruled.empty()) return;
    std::set<std::string> changed_modules;
    for (const LayoutTensor& stored : from_.tensors) {
      const LayoutTensor& target = to_.holder_of(stored.parts.front().source);
      const std::string& name = stored.described.name;
      if (stored.described.shape != target.described.shape ||
          stored.rotary_rows != target.rotary_rows || stored.transposed != target.transposed ||
          stored.parts.size() != target.parts.size()) {
        changed_modules.insert(name.substr(0, name.rfind('.') + 1));
      }
    }
    for (const LogicalTensor& tensor : unruled) {
      const auto is_changed = [&](const std::string& name) {
        for (std::size_t dot = name.find('.'); dot != std::string::npos;
             dot = name.find('.', dot + 1)) {
          if (changed_modules.contains(name.substr(0, dot + 1))) return true;
        }
        return false;
      };
      if (is_changed(tensor.name) ||
          std::ranges::any_of(other_spellings(tensor.name, model_.architecture.base_prefix),
                              is_changed)) {
        throw refusal(context(tensor.name),
                      " has no rule, and belongs to a module that the layout rearranges; ",
                      "add it to a --model file, or load the native layout");
      }
    }
  }

  Checkpoint& checkpoint_;
  const Model& model_;
  Layout from_;
  Layout to_;
  std::vector<std::optional<LogicalTensor>> sources_;  ///< By the model's tensors.
};

/// Within one layout, only wrappers, prefixes and old spellings go.
void use_layout_names(Checkpoint& checkpoint) {
  const Model& model = checkpoint.model.value();
  const Layout layout =
      checkpoint.layout == "hf" ? Layout() : build_layout(model, checkpoint.layout);
  const auto name = [&](int rule) -> const std::string& {
    return layout.tensors.empty() ? model.tensors[rule].name
                                  : layout.holder_of(rule).described.name;
  };
  for (LogicalTensor& tensor : checkpoint.tensors) {
    if (tensor.rule >= 0) tensor.name = name(tensor.rule);
    for (auto& tie : tensor.ties) tie.name = name(tie.rule);
  }
}

void unwrap_unruled(std::vector<LogicalTensor>& tensors) {
  if (std::ranges::all_of(tensors, [](const LogicalTensor& tensor) { return tensor.rule >= 0; }))
    return;
  std::unordered_set<std::string_view> names;
  for (LogicalTensor& tensor : tensors) {
    if (tensor.rule < 0) tensor.name = without_wrappers(tensor.name);
    if (!names.insert(tensor.name).second) {
      throw failure("two tensors are both ", in_quotes(tensor.name),
                    " without their wrappers; remove one");
    }
  }
}

}  // namespace

void relayout(Checkpoint& checkpoint, const std::string& layout) {
  if (layout == "native") return;
  if (!checkpoint.model && layout != "hf") {
    throw refusal("--layout ", in_quotes(layout),
                  " needs an architecture: ", no_architecture_advice(checkpoint));
  }
  if (checkpoint.model && layout != checkpoint.layout) {
    if (!layout.starts_with("megatron")) require_usual_weights(checkpoint);
    Relayout(checkpoint, layout).run();
  } else if (checkpoint.model) {
    use_layout_names(checkpoint);
  }
  unwrap_unruled(checkpoint.tensors);
}

}  // namespace tpload
