#include <set>

#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "formats/dcp/dcp.h"
#include "formats/readers.h"
#include "formats/series.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

Storage::Parser metadata_parser(DcpScope scope) {
  return [scope](const File& file) { return to_wire(read_dcp_metadata(file, scope)); };
}

/// Ranks that save apart each write what they replicate, and the first copy counts.
class MetadataMerger {
 public:
  void add(DcpMetadata of_rank) {
    const int first_file = static_cast<int>(whole_.files.size());
    std::ranges::move(of_rank.files, std::back_inserter(whole_.files));
    std::ranges::move(of_rank.skipped, std::back_inserter(whole_.skipped));
    for (DcpMetadata::Record state : of_rank.megatron_state) {
      state.file += first_file;
      if (whole_.megatron_state.empty()) whole_.megatron_state = {state};
    }
    for (DcpMetadata::Tensor& tensor : of_rank.tensors) {
      const std::vector<DcpMetadata::Chunk> chunks = std::exchange(tensor.chunks, {});
      const std::size_t index = index_of(tensor);
      for (DcpMetadata::Chunk chunk : chunks) {
        chunk.record.file += first_file;
        if (boxes_.emplace(index, chunk.box.origin, chunk.box.shape).second)
          whole_.tensors[index].chunks.push_back(chunk);
      }
    }
  }

  DcpMetadata finish() {
    for (const DcpMetadata::Tensor& tensor : whole_.tensors) {
      within([&] { return "tensor " + in_quotes(tensor.name); },
             [&] {
               check_tiling(tensor.shape, transformed(tensor.chunks, &DcpMetadata::Chunk::box));
             });
    }
    return std::move(whole_);
  }

 private:
  std::size_t index_of(const DcpMetadata::Tensor& tensor) {
    const auto [known, fresh] = indexes_.try_emplace(tensor.name, whole_.tensors.size());
    const DcpMetadata::Tensor& first =
        fresh ? whole_.tensors.emplace_back(tensor) : whole_.tensors[known->second];
    if (first.dtype != tensor.dtype || first.shape != tensor.shape) {
      throw failure("tensor ", in_quotes(tensor.name), " is ", tensor.dtype, ' ', tensor.shape,
                    ", but ", first.dtype, ' ', first.shape, " on an earlier rank; save it as a ",
                    "DTensor, or give each rank's a name of its own");
    }
    return known->second;
  }

  DcpMetadata whole_;
  std::map<std::string, std::size_t> indexes_;
  std::set<std::tuple<std::size_t, Dims, Dims>> boxes_;
};

/// A data file shows a rank whose metadata is lost.
int64_t count_ranks(const Entry& folder, const Series& metadata) {
  int64_t last = metadata.number(metadata.names.size() - 1);
  for (const std::string& name : folder.files) {
    if (const auto numbers = match_numbers("__#_#.distcp", name))
      last = std::max(last, numbers->front());
  }
  return last + 1;
}

}  // namespace

std::optional<DcpMetadata> find_dcp_metadata(Storage& storage, const std::string& path,
                                             const Entry& folder) {
  if (folder.has_file(kDcpMetadata)) {
    return from_wire<DcpMetadata>(
        storage.parse(path_join(path, kDcpMetadata), metadata_parser(DcpScope::job)));
  }
  const std::vector<Series> found = find_series(folder.files, kDcpRankMetadata);
  if (found.empty()) return std::nullopt;
  const Series& series = found.front();
  series.check_complete(path, {0, count_ranks(folder, series)});
  const auto paths =
      transformed(series.names, [&](const auto& name) { return path_join(path, name); });
  Catalog unused;
  const auto parsed = parse_weight_files(storage, paths, unused, metadata_parser(DcpScope::rank));
  MetadataMerger merger;
  for (std::size_t rank = 0; rank < paths.size(); ++rank)
    within(printable(paths[rank]), [&] { merger.add(from_wire<DcpMetadata>(parsed[rank])); });
  return within(printable(path), [&] { return merger.finish(); });
}

}  // namespace tpload
