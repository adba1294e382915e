#include "checkpoint/canonical.h"

#include "checkpoint/layout.h"
#include "checkpoint/quantization.h"

namespace tpload {

CanonicalMap::CanonicalMap(const Checkpoint& checkpoint) {
  const Layout layout = checkpoint.model ? build_layout(*checkpoint.model, checkpoint.layout,
                                                        has_ordered_groups(checkpoint.config))
                                         : Layout();
  const auto add = [&](std::string name, const Dims& shape) {
    tensors_.push_back({std::move(name), shape, positions_.size() - 1});
    return Piece{static_cast<int>(tensors_.size()) - 1,
                 View::dense(Box::whole(shape), DType::uint8)};
  };
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    std::vector<Piece>& positions = positions_.emplace_back();
    const LayoutTensor* made = tensor.rule < 0 ? nullptr : &layout.holder_of(tensor.rule);
    // What has no Hugging Face form stands for itself.
    if (made == nullptr || !made->obstacle.empty()) {
      positions.push_back(add(
          made == nullptr ? without_wrappers(tensor.name) : made->described.name, tensor.shape));
      continue;
    }
    std::map<int, Piece> whole_sources;
    for (const LayoutTensor::Part& part : made->parts) {
      const ModelTensor& source = checkpoint.model->tensors[part.source];
      if (!whole_sources.contains(part.source))
        whole_sources[part.source] = add(source.name, source.shape);
      if (auto moved = made->from_source(part, whole_sources[part.source]))
        positions.push_back(std::move(*moved));
      if (made->one_for_all) break;
    }
  }
}

void CanonicalMap::for_each_part(std::size_t tensor, const Memory& memory,
                                 const Visitor& visit) const {
  for (const Piece& positions : positions_[tensor]) {
    const auto common = intersect(positions.view.box, memory.view.box);
    if (!common) continue;
    for_each_unshuffled(
        positions.view, positions.shuffle, memory.narrowed(*common),
        [&](const View& from, const Memory& part) { visit(positions.file, part, from); });
  }
}

}  // namespace tpload
