#include "formats/dcp/dcp.h"
#include "formats/megatron/megatron_args.h"
#include "formats/megatron/megatron_numbering.h"
#include "formats/torch/state_dict.h"
#include "formats/weight_files.h"
#include "fuzzing.h"

namespace tpload {
namespace {

void read_as_state_dict(const PyValue& saved) {
  constexpr Range kStorage{100, 100'000};
  FileContents contents = read_state_dict(saved, [&](std::string_view) { return kStorage; });
  require_inside(contents, kStorage);
  Catalog catalog;
  std::vector<StoredTensor> tensors = take_tensors(std::move(contents), 0, catalog);
  renumber_experts(tensors, 1, 2);
  LayerNumbering().renumber(tensors);
}

void read_as_dcp_metadata(std::string_view bytes) {
  const DcpMetadata metadata = parse_dcp_metadata(bytes);
  for (const DcpMetadata::Tensor& tensor : metadata.tensors) {
    int64_t elements = 0;
    for (const DcpMetadata::Chunk& chunk : tensor.chunks) {
      require(Box::whole(tensor.shape).contains(chunk.box), "a chunk lies inside its tensor");
      require(chunk.record.file < std::ssize(metadata.files), "a chunk has a file");
      elements += chunk.box.elements();
    }
    require(elements == tensor.shape.product(), "chunks cover their tensor");
  }
}

}  // namespace

void fuzz(std::string_view input) {
  ByteCursor cursor(input, "pickle");
  const Pickle pickle(cursor);
  allow_refusal([&] { read_as_state_dict(pickle.root()); });
  allow_refusal([&] { read_megatron_run(pickle.root()); });
  if (pickle.root().find("state_dict_metadata") != nullptr) read_as_dcp_metadata(input);
}

}  // namespace tpload
