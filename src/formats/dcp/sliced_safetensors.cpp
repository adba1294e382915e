// What torch.distributed.checkpoint's HuggingFaceStorageWriter leaves with save_distributed: each
// rank's slices, and their origins. No whole shape is recorded, so the slices' reach is taken for
// it.

#include <set>

#include "core/lists.h"
#include "core/wire.h"
#include "formats/readers.h"
#include "formats/safetensors/safetensors.h"
#include "formats/series.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

FileContents read_slices(const File& file) {
  reject_impostors(file);
  FileContents contents = read_safetensors(file);
  std::map<std::string_view, Dims> origins;
  for (const auto& [name, origin] : contents.origins) origins.emplace(name, origin);
  for (auto& [name, view] : contents.tensors) {
    const auto origin = origins.find(name);
    if (origin == origins.end() || origin->second.size() != view.box.ndim()) {
      throw failure("does not say where its slice of ", in_quotes(name),
                    " begins; save the checkpoint again");
    }
    view = view.moved_to(origin->second);
  }
  contents.origins.clear();
  return contents;
}

/// A rank that holds nothing of a part writes no file for it, so only whole parts can be missed.
void require_every_part(const std::vector<std::string>& names, Catalog& catalog) {
  std::set<int64_t> ranks;
  std::set<int64_t> parts;
  int64_t count = 0;
  for (const std::string& name : names) {
    const std::vector<int64_t> numbers = match_numbers(kSlicedSafetensors, name).value();
    ranks.insert(numbers[0]);
    parts.insert(numbers[1]);
    count = std::max(count, numbers[2]);
  }
  int64_t part = 1;
  while (parts.contains(part)) ++part;
  if (part <= count) {
    throw failure(printable(catalog.folder), ": has no shard of part ", part, " of ", count,
                  "; copy or download it again");
  }
  catalog.may_be_one_slice = ranks.size() == 1;
}

void add_slice(StoredTensor& tensor, const Piece& slice) {
  const Box& box = slice.view.box;
  if (slice.view.dtype != tensor.dtype || box.ndim() != tensor.shape.size()) {
    throw failure("its slices differ in dtype or axes; the files come from different saves");
  }
  for (int axis = 0; axis < box.ndim(); ++axis) {
    const int64_t end = checked_add(box.origin[axis], box.shape[axis]);
    tensor.shape[axis] = std::max(tensor.shape[axis], end);
  }
  if (box.elements() > 0) tensor.pieces.push_back(slice);
}

/// Replicas repeat a box, and the first counts.
void settle_pieces(StoredTensor& tensor) {
  checked_bytes(tensor.shape, tensor.dtype);
  std::set<std::pair<Dims, Dims>> seen;
  std::erase_if(tensor.pieces, [&](const Piece& piece) {
    return !seen.emplace(piece.view.box.origin, piece.view.box.shape).second;
  });
  check_tiling(tensor.shape,
               transformed(tensor.pieces, [](const Piece& piece) { return piece.view.box; }));
}

}  // namespace

void read_sliced_safetensors(Storage& storage, const std::vector<std::string>& names,
                             Catalog& catalog) {
  catalog.format = "dcp_safetensors";
  require_every_part(names, catalog);
  const auto paths =
      transformed(names, [&](const auto& name) { return path_join(catalog.folder, name); });
  const auto results = parse_weight_files(
      storage, paths, catalog, [](const File& file) { return to_wire(read_slices(file)); });
  std::map<std::string, StoredTensor> tensors;
  const auto of_tensor = [&](const std::string& name) {
    return [&] { return cat(printable(catalog.folder), ": tensor ", in_quotes(name)); };
  };
  for (int file = 0; file < std::ssize(results); ++file) {
    for (const FileTensor& slice : from_wire<FileContents>(results[file]).tensors) {
      const StoredTensor first{slice.name, slice.view.dtype, slice.view.box.shape};
      StoredTensor& tensor = tensors.try_emplace(slice.name, first).first->second;
      within(of_tensor(slice.name), [&] { add_slice(tensor, {file, slice.view}); });
    }
  }
  std::vector<StoredTensor>& shard = catalog.shards.emplace_back();
  for (auto& entry : tensors) {
    within(of_tensor(entry.first), [&] { settle_pieces(entry.second); });
    shard.push_back(std::move(entry.second));
  }
}

}  // namespace tpload
