#include "core/wire.h"
#include "fuzzing.h"
#include "job/job.h"
#include "pipeline/live/inventory.h"

namespace tpload {
namespace {

bool is_small(const Dims& dims, int axes) {
  return dims.size() == axes &&
         std::ranges::all_of(dims, [](int64_t value) { return value >= 0 && value <= 64; });
}

bool is_known(DType dtype) { return static_cast<std::size_t>(dtype) < kDTypes.size(); }

bool lies_in(const Box& box, const Dims& shape) {
  return is_small(box.origin, shape.size()) && is_small(box.shape, shape.size()) &&
         box.elements() > 0 && Box::whole(shape).contains(box);
}

/// Ranks are of one build, and trust each other's holdings to be those of real tensors.
bool could_be_held(const Holding& holding) {
  const View& view = holding.view;
  const int axes = holding.whole_shape.size();
  const auto fits = [&](const auto& portion) {
    return lies_in(portion.box, holding.whole_shape) &&
           lies_in({portion.at, portion.box.shape}, view.box.shape);
  };
  return !holding.names.empty() && is_known(view.dtype) && is_small(holding.whole_shape, axes) &&
         is_small(view.box.shape, axes) && is_small(view.strides, axes) &&
         view.box.origin == Dims::zeros(axes) && view.offset == 0 &&
         std::ranges::all_of(holding.portions, fits);
}

bool could_be_said(const Provenance& provenance) {
  return *reinterpret_cast<const unsigned char*>(&provenance.was_loaded) <= 1 &&
         is_known(provenance.dtype.value_or(DType::uint8)) &&
         provenance.quantizer_files.size() % 2 == 0;
}

void require_apart(const LogicalTensor& tensor) {
  for (std::size_t i = 0; i < tensor.pieces.size(); ++i) {
    const Box& box = tensor.pieces[i].view.box;
    require(Box::whole(tensor.shape).contains(box), "a piece lies inside its tensor");
    for (std::size_t j = 0; j < i; ++j)
      require(!intersect(box, tensor.pieces[j].view.box), "no element has two sources");
  }
}

}  // namespace

/// What a rank says of its source in a transfer. Any bytes must be safe to decode.
void fuzz(std::string_view input) {
  Offer offer;
  WireReader{input}(offer.holdings, offer.provenance);
  if (!std::ranges::all_of(offer.holdings, could_be_held) || !could_be_said(offer.provenance))
    return;
  Job job(nullptr, 300, {});
  const Inventory inventory(job, offer, "native", {});
  for (const LogicalTensor& tensor : inventory.checkpoint->tensors) require_apart(tensor);
}

}  // namespace tpload
