#include "checkpoint/relayout.h"

#include <array>
#include <set>

#include "checkpoint/bind.h"
#include "checkpoint/layout.h"
#include "checkpoint/quantization.h"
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
    const LayoutTensor& stored = from_.tensors[from_.owner[tensor.rule]];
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
    for (const auto& tie : first.ties)
      tensor.ties.push_back({to_.tensors[to_.owner[tie.rule]].described.name, tie.rule});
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
      const LayoutTensor& target = to_.tensors[to_.owner[stored.parts.front().source]];
      const std::string& name = stored.described.name;
      if (stored.described.shape != target.described.shape ||
          stored.rotary_rows != target.rotary_rows || stored.transposed != target.transposed ||
          stored.parts.size() != target.parts.size()) {
        changed_modules.insert(name.substr(0, name.rfind('.') + 1));
      }
    }
    for (const LogicalTensor& tensor : unruled) {
      const std::string name = without_wrappers(tensor.name);
      for (std::size_t dot = name.find('.'); dot != std::string::npos;
           dot = name.find('.', dot + 1)) {
        if (!changed_modules.contains(name.substr(0, dot + 1))) continue;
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
void use_plain_names(Checkpoint& checkpoint) {
  const Layout layout =
      checkpoint.model ? build_layout(*checkpoint.model, checkpoint.layout) : Layout();
  const auto plain = [&](const std::string& name, int rule) {
    return rule < 0 ? without_wrappers(name) : layout.tensors[layout.owner[rule]].described.name;
  };
  std::set<std::string_view> names;
  for (LogicalTensor& tensor : checkpoint.tensors) {
    tensor.name = plain(tensor.name, tensor.rule);
    for (auto& tie : tensor.ties) tie.name = plain(tie.name, tie.rule);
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
  if (checkpoint.model && layout != checkpoint.layout) Relayout(checkpoint, layout).run();
  use_plain_names(checkpoint);
}

}  // namespace tpload
