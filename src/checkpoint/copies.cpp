#include "checkpoint/copies.h"

#include "checkpoint/quantization.h"
#include "core/errors.h"
#include "core/wire.h"
#include "device/copy.h"

namespace tpload {
namespace {

/// Scales that differ at all differ throughout. They are many, and `inspect` must stay quick.
constexpr int64_t kScaleSampleBytes = 64 * kKiB;

std::uint64_t hash_elements(const File& file, const View& stored, int64_t sample_bytes) {
  std::optional<Box> sample;
  for_each_window(View::dense(stored.box, stored.dtype), sample_bytes, [&](const View& window) {
    if (!sample) sample = window.box;
  });
  if (!sample) return 0;
  const View dense = View::dense(*sample, stored.dtype);
  std::string elements(dense.bytes(), '\0');
  for_each_window(stored.narrowed(*sample), sample_bytes, [&](View window) {
    std::string bytes = file.read(window.byte_range());
    window.offset = 0;
    copy_elements({reinterpret_cast<std::byte*>(bytes.data()), window},
                  {reinterpret_cast<std::byte*>(elements.data()), dense.narrowed(window.box)});
  });
  return hash_bytes(elements);
}

}  // namespace

std::vector<std::uint64_t> hash_pieces(Storage& storage, const std::vector<SourceFile>& files,
                                       const std::vector<Piece>& pieces, int64_t sample_bytes) {
  std::map<int, std::vector<std::size_t>> by_file;
  for (std::size_t i = 0; i < pieces.size(); ++i) by_file[pieces[i].file].push_back(i);
  std::vector<std::uint64_t> hashes(pieces.size());
  for (const auto& entry : by_file) {
    const std::vector<std::size_t>& indices = entry.second;
    const std::string found = storage.parse(files[entry.first].path, [&](const File& file) {
      WireWriter writer;
      for (const std::size_t i : indices) writer(hash_elements(file, pieces[i].view, sample_bytes));
      return writer.take();
    });
    WireReader reader(found);
    for (const std::size_t i : indices) reader(hashes[i]);
  }
  return hashes;
}

void require_equal_scales(Storage& storage, const Checkpoint& checkpoint) {
  std::vector<Piece> samples;
  std::vector<std::tuple<const std::string*, std::size_t, std::size_t>> pairs;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (tensor.spare_copies.empty() || tensor.split || !tensor.is_quantized_part ||
        as_companion(checkpoint, tensor).leaf.empty())
      continue;
    for (const Piece& loaded : tensor.pieces) {
      // Shards are mostly cut alike, so one sample of the first serves for all the others.
      std::optional<std::size_t> first;
      for (const Piece& spare : tensor.spare_copies) {
        const auto common = intersect(loaded.view.box, spare.view.box);
        if (!common) continue;
        if (!first || samples[*first].view.box != *common) {
          first = samples.size();
          samples.push_back({loaded.file, loaded.view.narrowed(*common)});
        }
        pairs.emplace_back(&tensor.name, *first, samples.size());
        samples.push_back({spare.file, spare.view.narrowed(*common)});
      }
    }
  }
  const std::vector<std::uint64_t> hashes =
      hash_pieces(storage, checkpoint.files, samples, kScaleSampleBytes);
  for (const auto& [name, first, other] : pairs) {
    if (hashes[first] == hashes[other]) continue;
    throw failure(printable(checkpoint.files[samples[other].file].path), ": tensor ",
                  in_quotes(*name), " is not the first shard's, so the shards were each ",
                  "quantised alone; load the unquantised model, or one that was quantised whole");
  }
}

}  // namespace tpload
