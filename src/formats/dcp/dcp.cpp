#include "formats/dcp/dcp.h"

#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "formats/readers.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_save.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

struct ChunkOfTensor {
  const DcpMetadata::Tensor* tensor;
  const DcpMetadata::Chunk* chunk;
};

/// `stored` is null if the file has nothing in the chunk's place.
View placed_chunk(const ChunkOfTensor& wanted, const View* stored) {
  const auto& [tensor, chunk] = wanted;
  if (stored == nullptr || stored->dtype != tensor->dtype ||
      stored->box.shape != chunk->box.shape) {
    throw failure("is not the ", tensor->dtype, ' ', chunk->box.shape, " that ", kDcpMetadata,
                  " describes; the files come from different saves");
  }
  return stored->moved_to(chunk->box.origin);
}

template <class Find>
std::vector<View> views_by(const std::vector<ChunkOfTensor>& chunks, const Find& find) {
  return transformed(chunks, [&](const ChunkOfTensor& each) {
    return within([&] { return "tensor " + in_quotes(each.tensor->name); },
                  [&] { return find(each); });
  });
}

/// Such a file has one slice of a tensor at most, and says which.
std::vector<View> views_in_safetensors(const FileContents& saved,
                                       const std::vector<ChunkOfTensor>& chunks) {
  std::map<std::string_view, const View*> views;
  for (const auto& [name, view] : saved.tensors) views.emplace(name, &view);
  std::map<std::string_view, Dims> origins;
  for (const auto& [name, origin] : saved.origins) origins.emplace(name, origin);
  return views_by(chunks, [&](const ChunkOfTensor& each) {
    const std::string name = each.tensor->nesting + each.tensor->name;
    const bool is_there = views.contains(name) && origins.contains(name) &&
                          origins.at(name) == each.chunk->box.origin;
    return placed_chunk(each, is_there ? views.at(name) : nullptr);
  });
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

/// Each record is a zip of its own, with a short pickle before the data and a directory after it.
std::vector<Range> ends_of_records(const std::vector<ChunkOfTensor>& chunks) {
  constexpr int64_t kEnd = 1280;
  std::vector<Range> ends;
  for (const auto& [tensor, chunk] : chunks) {
    const Range record{chunk->record.offset, chunk->record.offset + chunk->record.length};
    const int64_t bytes = std::min(kEnd, record.size());
    ends.insert(ends.end(),
                {{record.begin, record.begin + bytes}, {record.end - bytes, record.end}});
  }
  return ends;
}

std::vector<View> chunk_views(const File& file, const std::vector<ChunkOfTensor>& chunks) {
  reject_impostors(file);
  const int64_t first = std::min(chunks.front().chunk->record.offset, file.size());
  const std::string start = file.read({first, std::min(first + 64, file.size())});
  if (!looks_like_torch_save(start) && looks_like_safetensors(start))
    return views_in_safetensors(read_safetensors(file, first), chunks);
  const int64_t end = end_of_records(chunks);
  if (end > file.size()) {
    throw failure("is cut short: ", kDcpMetadata, " needs ", end, " bytes of it, and it has ",
                  file.size(), "; copy or download it again");
  }
  file.expect_reads(ends_of_records(chunks));
  return views_by(chunks, [&](const ChunkOfTensor& each) {
    const DcpMetadata::Record& record = each.chunk->record;
    const FileContents saved =
        read_torch_save(file, {record.offset, record.offset + record.length});
    return placed_chunk(each, saved.tensors.size() == 1 ? &saved.tensors.front().view : nullptr);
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
