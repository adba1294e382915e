#include "checkpoint/assembly.h"

#include <unordered_set>

#include "core/errors.h"
#include "core/lists.h"

namespace tpload {
namespace {

Excerpt whole_excerpt(std::size_t source, const Dims& shape) {
  Excerpt excerpt{source, Dims::zeros(shape.size()), Box::whole(shape)};
  for (int axis = 0; axis < shape.size(); ++axis) {
    excerpt.axes.push_back(axis);
    excerpt.steps.push_back(1);
  }
  return excerpt;
}

bool lies_within(const Excerpt& excerpt, const Dims& shape) {
  const int ndim = excerpt.box.ndim();
  if (excerpt.first.size() != shape.size() || excerpt.axes.size() != ndim ||
      excerpt.steps.size() != ndim) {
    return false;
  }
  Box reach{excerpt.first, shape};
  for (int axis = 0; axis < shape.size(); ++axis) reach.shape[axis] = 1;
  for (int axis = 0; axis < ndim; ++axis) {
    const int along = static_cast<int>(excerpt.axes[axis]);
    const int64_t length = excerpt.box.shape[axis];
    if (along < 0 && length <= 1) continue;
    if (along < 0 || along >= shape.size() || excerpt.steps[axis] < 1 ||
        std::ranges::count(excerpt.axes, along) > 1) {
      return false;
    }
    reach.shape[along] = (length - 1) * excerpt.steps[axis] + 1;
  }
  return excerpt.box.elements() == 0 || Box::whole(shape).contains(reach);
}

/// What the excerpt takes of a view of its source, in the assembly's coordinates. `first` becomes
/// the source's element at its origin.
std::optional<View> excerpted_view(const Excerpt& excerpt, const View& stored, Dims& first) {
  first = excerpt.first;
  View view{excerpt.box, stored.offset, Dims::zeros(excerpt.box.ndim()), stored.dtype};
  for (int axis = 0; axis < view.box.ndim(); ++axis) {
    const int along = static_cast<int>(excerpt.axes[axis]);
    if (along < 0) continue;
    const int64_t step = excerpt.steps[axis];
    const auto steps_before = [&](int64_t index) {
      return std::clamp<int64_t>((index - first[along] + step - 1) / step, 0, view.box.shape[axis]);
    };
    const Range held = stored.box.along(along);
    const Range taken{steps_before(held.begin), steps_before(held.end)};
    first[along] += taken.begin * step;
    view.box.origin[axis] += taken.begin;
    view.box.shape[axis] = taken.size();
    view.strides[axis] = stored.strides[along] * step;
  }
  if (view.box.elements() == 0) return std::nullopt;
  for (int along = 0; along < first.size(); ++along) {
    const Range held = stored.box.along(along);
    if (first[along] < held.begin || first[along] >= held.end) return std::nullopt;
    view.offset += (first[along] - held.begin) * stored.strides[along];
  }
  return view;
}

std::optional<Piece> excerpted_piece(const Excerpt& excerpt, const Piece& stored) {
  Dims first;
  const std::optional<View> view = excerpted_view(excerpt, stored.view, first);
  if (!view) return std::nullopt;
  Piece piece{stored.file, *view, stored.shuffle};
  if (const int64_t head = stored.shuffle.head_rows;
      stored.shuffle &&
      (excerpt.axes.empty() || excerpt.axes[0] != 0 || excerpt.steps[0] != 1 ||
       (first[0] - stored.view.box.origin[0]) % head != 0 || view->box.shape[0] % head != 0)) {
    throw refusal("the model rearranges rows that are stored in another order too; ",
                  "first convert the checkpoint with `tpload reshard --to hf`");
  }
  return piece;
}

/// One that holds the values of both.
DType common_dtype(DType a, DType b) {
  if (a == b) return a;
  if (!is_castable(a) || !is_castable(b))
    throw refusal("its parts are stored as ", a, " and as ", b, "; store them alike");
  return a == DType::float64 || b == DType::float64 ? DType::float64 : DType::float32;
}

LogicalTensor assembled_tensor(const Assembly& assembly,
                               const std::vector<LogicalTensor>& sources) {
  check_tiling(assembly.shape, transformed(assembly.excerpts, &Excerpt::box));
  const LogicalTensor& leading = sources.at(assembly.excerpts.at(0).source);
  LogicalTensor tensor{assembly.name, leading.dtype, assembly.shape};
  for (const Excerpt& excerpt : assembly.excerpts) {
    const LogicalTensor& source = sources.at(excerpt.source);
    if (!lies_within(excerpt, source.shape))
      throw failure("it reaches outside ", in_quotes(source.name), "; report this as a bug");
    tensor.dtype = common_dtype(tensor.dtype, source.dtype);
    tensor.is_quantized_part |= source.is_quantized_part;
    tensor.is_added_by_overlay |= source.is_added_by_overlay;
    const PieceMove take = [&](const Piece& stored) { return excerpted_piece(excerpt, stored); };
    for (const Piece& stored : source.pieces) {
      if (auto piece = moved_with_terms(stored, take)) tensor.pieces.push_back(std::move(*piece));
    }
  }
  return tensor;
}

void require_distinct_names(const std::vector<LogicalTensor>& tensors) {
  std::unordered_set<std::string_view> names;
  for (const LogicalTensor& tensor : tensors) {
    if (names.insert(tensor.name).second) continue;
    throw refusal("two stored tensors would both be the model's ", in_quotes(tensor.name),
                  "; remove one from the checkpoint");
  }
}

/// Along a step of more than 1, the source has no box of them, but one for each index.
void visit_as_source(const Excerpt& excerpt, const Memory& part,
                     const Disassembly::Visitor& visit) {
  const Box& box = part.view.box;
  View view{{excerpt.first, excerpt.first}, part.view.offset, excerpt.first, part.view.dtype};
  for (int along = 0; along < view.box.ndim(); ++along) {
    view.box.shape[along] = 1;
    view.strides[along] = 0;
  }
  for (int axis = 0; axis < box.ndim(); ++axis) {
    const int along = static_cast<int>(excerpt.axes[axis]);
    if (along < 0) continue;
    if (excerpt.steps[axis] > 1 && box.shape[axis] > 1) {
      for (int64_t index = box.origin[axis]; index < box.along(axis).end; ++index)
        visit_as_source(excerpt, part.narrowed(box.with(axis, {index, index + 1})), visit);
      return;
    }
    view.box.origin[along] += (box.origin[axis] - excerpt.box.origin[axis]) * excerpt.steps[axis];
    view.box.shape[along] = box.shape[axis];
    view.strides[along] = part.view.strides[axis];
  }
  visit(excerpt.source, {part.base, view});
}

}  // namespace

void Disassembly::for_each_part(std::size_t tensor, const Memory& memory,
                                const Visitor& visit) const {
  for (const Excerpt& excerpt : excerpts_[tensor]) {
    if (const auto common = intersect(excerpt.box, memory.view.box))
      visit_as_source(excerpt, memory.narrowed(*common), visit);
  }
}

std::optional<Disassembly> assemble(Checkpoint& checkpoint, std::vector<Assembly> assemblies) {
  if (assemblies.empty()) return std::nullopt;
  std::vector<LogicalTensor>& sources = checkpoint.tensors;
  std::optional<Checkpoint> stored;
  if (!checkpoint.recorded_digests.empty()) stored = checkpoint;
  std::vector<LogicalTensor> tensors;
  std::vector<std::vector<Excerpt>> excerpts;
  std::vector<bool> is_drawn_on(sources.size());
  for (Assembly& assembly : assemblies) {
    within([&] { return "tensor " + in_quotes(assembly.name); },
           [&] { tensors.push_back(assembled_tensor(assembly, sources)); });
    for (const Excerpt& excerpt : assembly.excerpts) is_drawn_on[excerpt.source] = true;
    excerpts.push_back(std::move(assembly.excerpts));
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (is_drawn_on[i]) continue;
    excerpts.push_back({whole_excerpt(i, sources[i].shape)});
    tensors.push_back(std::move(sources[i]));
  }
  require_distinct_names(tensors);
  checkpoint.tensors = std::move(tensors);
  if (!stored) return std::nullopt;
  return Disassembly(std::move(*stored), std::move(excerpts));
}

}  // namespace tpload
