#include "core/wire.h"
#include "formats/dcp/dcp.h"
#include "formats/megatron/megatron_args.h"
#include "formats/torch/torch_save.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

/// One tensor for each index of the first axis, with the index in its name.
void unstack(const StoredTensor& stack, const std::string& before, const std::string& after,
             std::vector<StoredTensor>& tensors) {
  if (stack.shape.empty()) {
    throw failure("tensor ", in_quotes(stack.name), " of shape ", stack.shape,
                  " is no stack of layers or experts; save the checkpoint again");
  }
  const std::size_t first = tensors.size();
  for (int64_t index = 0; index < stack.shape[0]; ++index) {
    tensors.push_back({cat(before, index, after), stack.dtype, without_first(stack.shape)});
  }
  for (const Piece& piece : stack.pieces) {
    const View& view = piece.view;
    const Box box{without_first(view.box.origin), without_first(view.box.shape)};
    for (int64_t step = 0; step < view.box.shape[0]; ++step) {
      const View part{box, view.offset + step * view.strides[0], without_first(view.strides),
                      view.dtype};
      tensors[first + view.box.origin[0] + step].pieces.push_back({piece.file, part});
    }
  }
}

/// Real chunks hold one layer or expert each, but strides let a few bytes claim any number.
int64_t pieces_added_by(const StoredTensor& stack) {
  if (stack.shape.empty()) return 0;
  int64_t added = stack.pieces.empty() ? stack.shape[0] : 0;
  for (const Piece& piece : stack.pieces) added = checked_add(added, piece.view.box.shape[0] - 1);
  return added;
}

/// Unstacks the tensors in whose names no number follows `module`, which becomes `renamed`.
void unstack_under(std::string_view module, std::string_view renamed,
                   std::vector<StoredTensor>& tensors) {
  constexpr int64_t kMostAdded = 100'000;
  int64_t added = 0;
  std::vector<StoredTensor> result;
  for (StoredTensor& tensor : tensors) {
    const std::size_t at = tensor.name.find(module);
    const std::string rest = at == std::string::npos ? "" : tensor.name.substr(at + module.size());
    if (rest.empty() || parse_integer(rest.substr(0, rest.find('.')))) {
      result.push_back(std::move(tensor));
    } else {
      added += pieces_added_by(tensor);
      if (added > kMostAdded) throw over_limit(kMostAdded, "layers or experts stacked in chunks");
      unstack(tensor, tensor.name.substr(0, at).append(renamed), '.' + rest, result);
    }
  }
  tensors = std::move(result);
}

/// From common.pt; newer releases put the same dict among the data, inside a list.
MegatronRun read_common_state(Storage& storage, const std::string& path, const Entry& folder,
                              const DcpMetadata& metadata) {
  const bool own_file = folder.has_file("common.pt");
  if (!own_file && metadata.megatron_state.empty()) return {};
  const auto record = own_file ? DcpMetadata::Record{} : metadata.megatron_state.front();
  const std::string name = own_file ? "common.pt" : metadata.files[record.file];
  return from_wire<MegatronRun>(storage.parse(path_inside(path, name), [&](const File& file) {
    reject_impostors(file);
    MegatronRun run;
    visit_torch_save(file, {record.offset, own_file ? file.size() : record.offset + record.length},
                     [&](const PyValue& saved, const StorageFinder&) {
                       run = read_megatron_run(own_file ? saved : saved.item(0));
                     });
    return to_wire(run);
  }));
}

}  // namespace

void adopt_megatron_dist(Storage& storage, const std::string& path, const Entry& folder,
                         const DcpMetadata& metadata, Catalog& catalog) {
  std::vector<StoredTensor>& tensors = catalog.shards.front();
  const auto has_megatron_name = [](const StoredTensor& tensor) {
    return tensor.name.find(".linear_") != std::string::npos;
  };
  // Other programs, too, leave a metadata.json beside their checkpoints.
  if (std::ranges::none_of(tensors, has_megatron_name)) return;
  catalog.format = "megatron_dist";
  catalog.pads_vocabulary = true;
  catalog.megatron_args = read_common_state(storage, path, folder, metadata).args;
  within(printable(path), [&] {
    unstack_under(".layers.", ".layers.", tensors);
    unstack_under(".experts.experts.", ".experts.local_experts.", tensors);
  });
}

}  // namespace tpload
