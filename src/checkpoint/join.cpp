#include "checkpoint/join.h"

#include "core/errors.h"
#include "core/lists.h"

namespace tpload {
namespace {

class Joiner {
 public:
  Joiner(std::span<const ShardSlice> slices, const ModelTensor& rule, const Catalog& catalog)
      : slices_(slices),
        rule_(rule),
        catalog_(catalog),
        shards_(static_cast<int>(catalog.shards.size())),
        result_(described_tensor(rule, "", slice(0).dtype)) {}

  LogicalTensor joined() {
    for (const ShardSlice& other : slices_) {
      if (other.tensor->dtype != result_.dtype) {
        throw failure(where(*other.tensor), " is ", other.tensor->dtype, ", but ", result_.dtype,
                      " in the first shard; the files come from different checkpoints");
      }
      if (other.tensor->shape.size() != rule_.shape.size()) throw mismatch();
    }
    if (rule_.stacks_experts && std::ssize(slices_) == shards_ &&
        slice(0).shape[0] != rule_.shape[0]) {
      join_end_to_end(0, nullptr);
    } else if (!rule_.split || (slices_.size() == 1 && slice(0).shape == rule_.shape)) {
      join_replicas();
    } else {
      join_slices(*rule_.split);
    }
    result_.name = std::move(slice(0).name);
    return std::move(result_);
  }

 private:
  StoredTensor& slice(int index) const { return *slices_[index].tensor; }

  void join_slices(const SplitRule& split) {
    if (std::ssize(slices_) != shards_) throw lacking_shard();
    const Split& first = split.sections.front();
    if (split.sections.size() > 1 || (first.kind == Split::Kind::kv_heads && shards_ > first.count))
      return join_by_rule();
    if (first.kind != Split::Kind::vocabulary) return join_end_to_end(split.axis, nullptr);
    // Llama 1 and 2 cut their embeddings by columns, and no file says so.
    const int other = 1 - split.axis;
    const bool by_columns = rule_.shape.size() == 2 && slice(0).shape[other] != rule_.shape[other];
    join_end_to_end(by_columns ? other : split.axis, by_columns ? nullptr : &first);
  }

  void join_replicas() {
    for (int i = 0; i < std::ssize(slices_); ++i) {
      if (slice(i).shape != rule_.shape) throw mismatch();
      if (i > 0) std::ranges::copy(slice(i).pieces, std::back_inserter(result_.spare_copies));
    }
    result_.pieces = std::move(slice(0).pieces);
  }

  /// Slices may have any sizes, since writers deal spare rows in different ways.
  void join_end_to_end(int axis, const Split* vocabulary) {
    int64_t end = 0;
    result_.pieces.reserve(shards_);
    for (int i = 0; i < shards_; ++i) {
      const int64_t extent = slice(i).shape[axis];
      if (slice(i).shape != rule_.shape.with(axis, extent)) throw mismatch();
      take(i, axis, {0, std::clamp<int64_t>(rule_.shape[axis] - end, 0, extent)}, end,
           result_.pieces);
      end = checked_add(end, extent);
    }
    const bool padded =
        vocabulary != nullptr && (end == vocabulary->part(shards_, shards_ - 1).end ||
                                  (catalog_.pads_vocabulary && end > rule_.shape[axis]));
    if (end != rule_.shape[axis] && !padded) throw mismatch();
  }

  /// Where a slice's size alone cannot tell what it holds: fused sections, and repeated KV heads.
  void join_by_rule() {
    const int axis = rule_.split->axis;
    std::vector<int64_t> taken(shards_, 0);
    int64_t section_start = 0;
    for (const Split& section : rule_.split->sections) {
      if (section.obstacle(shards_, true)) throw mismatch();
      for (int i = 0; i < shards_; ++i) {
        const Range part = section.part(shards_, i);
        const bool repeat = i > 0 && part == section.part(shards_, i - 1);
        take(i, axis, {taken[i], taken[i] + part.size()}, section_start + part.begin,
             repeat ? result_.spare_copies : result_.pieces);
        taken[i] += part.size();
      }
      section_start += section.extent();
    }
    for (int i = 0; i < shards_; ++i) {
      if (slice(i).shape != rule_.shape.with(axis, taken[i])) throw mismatch();
    }
  }

  /// Puts the `range` of a slice at `start` in the whole tensor.
  void take(int index, int axis, Range range, int64_t start, std::vector<Piece>& pieces) const {
    const Box wanted = Box::whole(slice(index).shape).with(axis, range);
    for (const Piece& piece : slice(index).pieces) {
      const View& view = piece.view;
      if (const auto part = intersect(view.box, wanted)) {
        const Dims origin = part->origin.with(axis, part->origin[axis] - range.begin + start);
        pieces.push_back({piece.file, view.narrowed(*part).moved_to(origin)});
      }
    }
  }

  std::string where(const StoredTensor& tensor) const {
    const std::string& path =
        tensor.pieces.empty() ? catalog_.folder : catalog_.files[tensor.pieces[0].file].path;
    return cat(printable(path), ": tensor ", in_quotes(tensor.name));
  }

  Error mismatch() const {
    const auto shapes = transformed(slices_, [](ShardSlice each) { return each.tensor->shape; });
    const std::string source =
        catalog_.config_path.empty() ? "the architecture" : name_of(catalog_.config_path);
    const bool maybe_sharded = catalog_.format != "safetensors" && catalog_.format != "torch";
    return failure(where(slice(0)), " has shape ", join(shapes, ", ", 4),
                   shapes.size() > 1 ? cat(" in its ", shapes.size(), " shards") : "", ", but ",
                   printable(source), " implies ", rule_.shape,
                   shapes.size() > 1 ? " in all; " : "; ",
                   maybe_sharded ? "a shard is missing, or " : "",
                   "the config is another model's (--model none loads whole tensors unchecked)");
  }

  Error lacking_shard() const {
    int shard = 0;
    while (shard < std::ssize(slices_) && slices_[shard].shard == shard) ++shard;
    return failure(where(slice(0)), " is a slice, and shard ", shard, " of ", shards_,
                   " lacks its own; the files come from different checkpoints");
  }

  std::span<const ShardSlice> slices_;
  const ModelTensor& rule_;
  const Catalog& catalog_;
  int shards_;
  LogicalTensor result_;
};

}  // namespace

LogicalTensor join_shards(std::span<const ShardSlice> slices, const ModelTensor& rule,
                          const Catalog& catalog) {
  return Joiner(slices, rule, catalog).joined();
}

}  // namespace tpload
