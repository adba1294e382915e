#pragma once

#include "formats/catalog.h"
#include "store/storage.h"

namespace tpload {

/// The model's part of the .metadata file of torch.distributed.checkpoint.
struct DcpMetadata {
  /// One torch.save within a data file; or the start of the safetensors that fill its rest.
  struct Record {
    int file = 0;  ///< An index into `files`.
    int64_t offset = 0;
    int64_t length = 0;

    auto fields() { return std::tie(file, offset, length); }
  };

  struct Chunk {
    Box box;
    Record record;

    auto fields() { return std::tie(box, record); }
  };

  /// Its chunks cover it exactly once.
  struct Tensor {
    std::string name;
    DType dtype = DType::uint8;
    Dims shape;
    std::vector<Chunk> chunks;
    std::string nesting;  ///< What came off the start of its name.

    auto fields() { return std::tie(name, dtype, shape, chunks, nesting); }
  };

  std::vector<std::string> files;  ///< Only those that hold one of these records.
  std::vector<Tensor> tensors;
  std::vector<Record> megatron_state;  ///< One, if Megatron put its arguments among the data.
  std::vector<std::string> skipped;

  auto fields() { return std::tie(files, tensors, megatron_state, skipped); }
};

/// Whether a .metadata is the whole job's, or lists only the chunks of the rank that wrote it.
enum class DcpScope : std::uint8_t { job, rank };

DcpMetadata parse_dcp_metadata(std::string_view bytes, DcpScope scope = DcpScope::job);
DcpMetadata read_dcp_metadata(const File& file, DcpScope scope);

/// That of the job; or, if its ranks saved without collectives, all of theirs as one. Empty if the
/// folder has neither.
std::optional<DcpMetadata> find_dcp_metadata(Storage& storage, const std::string& path,
                                             const Entry& folder);

/// Finds each chunk's data, and adds the tensors to the catalog.
void read_dcp_tensors(Storage& storage, const std::string& folder, const DcpMetadata& metadata,
                      Catalog& catalog);

/// For Megatron's torch_dist, once the tensors are in the catalog: unstacks layers and experts, and
/// reads the arguments.
void adopt_megatron_dist(Storage& storage, const std::string& path, const Entry& folder,
                         const DcpMetadata& metadata, Catalog& catalog);

}  // namespace tpload
