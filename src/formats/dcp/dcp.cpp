#include "formats/dcp/dcp.h"

#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "formats/readers.h"
#include "formats/torch/torch_save.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

struct ChunkOfTensor {
  const DcpMetadata::Tensor* tensor;
  const DcpMetadata::Chunk* chunk;
};

View chunk_view(const File& file, const DcpMetadata::Tensor& tensor,
                const DcpMetadata::Chunk& chunk) {
  const Range extent{chunk.record.offset, chunk.record.offset + chunk.record.length};
  const FileContents saved = read_torch_save(file, extent);
  if (saved.tensors.size() != 1 || saved.tensors.front().view.dtype != tensor.dtype ||
      saved.tensors.front().view.box.shape != chunk.box.shape) {
    throw failure("is not the ", tensor.dtype, ' ', chunk.box.shape, " that ", kDcpMetadata,
                  " describes; the files come from different saves");
  }
  return saved.tensors.front().view.moved_to(chunk.box.origin);
}

/// Where the last record ends. Throws if two of them overlap.
int64_t end_of_records(std::vector<ChunkOfTensor> chunks) {
  std::ranges::sort(chunks, {},
                    [](const ChunkOfTensor& each) { return each.chunk->record.offset; });
  int64_t end = 0;
  for (const auto& [tensor, chunk] : chunks) {
    if (chunk->record.offset < end) {
      throw failure(kDcpMetadata, " makes tensor ", in_quotes(tensor->name),
                    " overlap the data before it; save the checkpoint again");
    }
    end = checked_add(chunk->record.offset, chunk->record.length);
  }
  return end;
}

std::vector<View> chunk_views(const File& file, const std::vector<ChunkOfTensor>& chunks) {
  reject_impostors(file);
  const int64_t end = end_of_records(chunks);
  if (end > file.size()) {
    throw failure("is cut short: ", kDcpMetadata, " needs ", end, " bytes of it, and it has ",
                  file.size(), "; copy or download it again");
  }
  return transformed(chunks, [&](const ChunkOfTensor& each) {
    return within([&] { return "tensor " + in_quotes(each.tensor->name); },
                  [&] { return chunk_view(file, *each.tensor, *each.chunk); });
  });
}

}  // namespace

void read_dcp_tensors(Storage& storage, const std::string& folder, const DcpMetadata& metadata,
                      Catalog& catalog) {
  catalog.format = "dcp";
  catalog.skipped = metadata.skipped;
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  std::map<std::string, std::vector<ChunkOfTensor>, decltype(&natural_less)> by_file(natural_less);
  for (const DcpMetadata::Tensor& tensor : metadata.tensors) {
    tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    for (const DcpMetadata::Chunk& chunk : tensor.chunks) {
      by_file[metadata.files[chunk.record.file]].push_back({&tensor, &chunk});
    }
  }
  const auto paths =
      transformed(by_file, [&](const auto& each) { return path_inside(folder, each.first); });

  int file = static_cast<int>(catalog.files.size());
  const auto results = parse_weight_files(storage, paths, catalog, [&](const File& data) {
    return to_wire(chunk_views(data, by_file.at(name_of(data.path()))));
  });
  auto result = results.begin();
  for (const auto& [name, chunks] : by_file) {
    const auto views = from_wire<std::vector<View>>(*result++);
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      tensors[chunks[i].tensor - metadata.tensors.data()].pieces.push_back({file, views[i]});
    }
    ++file;
  }
}

}  // namespace tpload
