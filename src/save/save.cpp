#include "save/save.h"

#include <unordered_map>

#include "core/poll_until.h"
#include "core/wire.h"
#include "formats/manifest.h"
#include "formats/safetensors.h"
#include "io/output_file.h"

namespace tpload {
namespace {

constexpr int64_t kLargestPart = 5 * kGiB;

/// Writes one rank's tensors, from whatever device they are on.
class RankWriter {
 public:
  RankWriter(Job& job, const Checkpoint& checkpoint, int64_t staging)
      : job_(job), checkpoint_(checkpoint), step_(std::min(staging, 16 * kMiB)) {}

  /// Returns the number of files.
  int write(std::span<const HeldTensor> tensors, const std::string& folder) {
    std::vector<std::vector<const HeldTensor*>> parts(1);
    int64_t part_bytes = 0;
    for (const HeldTensor& held : tensors) {
      const int64_t bytes = checked_bytes(held.type.shape, held.type.dtype);
      if (part_bytes > 0 && part_bytes + bytes > kLargestPart) {
        parts.emplace_back();
        part_bytes = 0;
      }
      parts.back().push_back(&held);
      part_bytes += bytes;
    }
    for (int part = 0; part < std::ssize(parts); ++part) {
      write_part(path_join(folder, rank_file_name(job_.rank(), part)), parts[part]);
    }
    return static_cast<int>(parts.size());
  }

 private:
  void write_part(const std::string& path, const std::vector<const HeldTensor*>& tensors) {
    std::vector<FileTensor> entries;
    entries.reserve(tensors.size());
    for (const HeldTensor* held : tensors) {
      entries.push_back({checkpoint_.tensors[held->index].name,
                         View::dense(Box::whole(held->type.shape), held->type.dtype)});
    }
    OutputFile file(path);
    file.write(0, lay_out_safetensors(entries));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const View& place = entries[i].view;
      for (int64_t done = 0; done < place.bytes(); done += step_) {
        const int64_t bytes = std::min(step_, place.bytes() - done);
        file.write(place.offset + done, on_host(*tensors[i], done, bytes), bytes);
        job_.poll(written_ += bytes, true, "writing");
      }
    }
    file.finish();
  }

  const std::byte* on_host(const HeldTensor& held, int64_t offset, int64_t bytes) {
    const std::byte* data = held.allocation.data + offset;
    if (held.device->is_host()) return data;
    if (!buffer_) buffer_ = held.device->host_buffer(step_);
    const PendingPtr copy = held.device->download(buffer_.get(), data, bytes);
    try {
      while (!poll_until(0.05, [&] { return is_done(copy); })) {
        job_.poll(written_, false, "copying from its device");
      }
    } catch (...) {
      held.device->settle();
      throw;
    }
    return buffer_.get();
  }

  Job& job_;
  const Checkpoint& checkpoint_;
  int64_t step_;
  Buffer buffer_;
  int64_t written_ = 0;
};

bool travels_with_weights(std::string_view name) {
  for (const std::string_view start : {"tokenizer", "vocab.", "chat_template."}) {
    if (name.starts_with(start)) return true;
  }
  for (const std::string_view end :
       {"config.json", "tokens.json", "tokens_map.json", ".model", ".tiktoken"}) {
    if (name.ends_with(end)) return true;
  }
  return name == "params.json" || name == "merges.txt" || name == "tekken.json";
}

/// They come through the job's storage, since only another host may have them.
void copy_side_files(Job& job, const Checkpoint& checkpoint, const std::string& folder) {
  JobStorage storage(job, checkpoint.folder);
  for (const std::string& name : storage.look(checkpoint.folder).files) {
    const std::string source = path_join(checkpoint.folder, name);
    if (name.starts_with('.') ||
        (!travels_with_weights(name) && source != checkpoint.config.path()))
      continue;
    const std::string text = storage.parse(source, [](const File& file) {
      return file.read({0, file.size()});
    });
    if (job.rank() == 0) write_synced(path_join(folder, name), text);
  }
}

Manifest describe(const Checkpoint& checkpoint, const Placement& placement) {
  const Mesh& mesh = placement.mesh;
  Manifest manifest{mesh.tp,
                    mesh.pp,
                    mesh.dp,
                    checkpoint.layout,
                    name_of(checkpoint.config.path()),
                    placement.model_dtype};
  std::unordered_map<const Slicing*, std::size_t> box_set_of;
  for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) {
    const PlacedTensor& placed = placement.tensors[i];
    const auto [set, fresh] = box_set_of.emplace(placed.slicing.get(), manifest.box_sets.size());
    manifest.tensors.push_back({checkpoint.tensors[i].name, placed.dtype,
                                checkpoint.tensors[i].shape, placed.stages, set->second});
    if (!fresh) continue;
    auto& boxes = manifest.box_sets.emplace_back();
    for (const Share& share : placed.slicing->shares) {
      boxes.push_back({share.box});
      for (const auto& [tp_index, at] : share.holders)
        boxes.back().holders.push_back({tp_index, at});
    }
  }
  return manifest;
}

}  // namespace

void save_ranks(Job& job, const Checkpoint& checkpoint, const Placement& placement,
                std::span<const HeldTensor> held, const Options& options, OutputFolder& folder) {
  int64_t total = 0;
  for (int seat = 0; seat < placement.mesh.seats(); ++seat) total += placement.bytes_placed(seat);
  job.enter("save", total * placement.mesh.dp);
  folder.begin();
  copy_side_files(job, checkpoint, folder.path());
  const std::vector<std::string> parts = job.all_gather(
      to_wire(RankWriter(job, checkpoint, options.staging).write(held, folder.path())));
  if (job.rank() == 0) {
    Manifest manifest = describe(checkpoint, placement);
    for (int rank = 0; rank < job.size(); ++rank) {
      for (int part = 0; part < from_wire<int>(parts[rank]); ++part) {
        manifest.files.push_back({rank_file_name(rank, part), rank});
      }
    }
    write_synced(path_join(folder.path(), kManifestName), format_manifest(manifest));
  }
  folder.finish();
}

}  // namespace tpload
