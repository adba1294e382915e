#include "operations/save/band_writer.h"

#include "device/copy.h"
#include "pipeline/check/held_bands.h"

namespace tpload {
namespace {

/// Whether the shares take turns within each row of a band, rather than follow each other.
bool cuts_rows(const Slicing& slicing, const Box& band) {
  for (int axis = 0; axis < slicing.axis; ++axis) {
    if (band.shape[axis] > 1) return true;
  }
  return false;
}

/// Visits a rank's parts of a band, in the coordinates of that rank's tensor.
template <class Visit>
void for_each_part_held(const Slicing& slicing, int tp_index, const Memory& band,
                        const Visit& visit) {
  for (const Share& share : slicing.near(band.view.box)) {
    const Share::Holder* holder = share.holder(tp_index);
    const auto part = holder != nullptr ? intersect(share.box, band.view.box) : std::nullopt;
    if (!part) continue;
    const Dims at = translated(part->origin, share.box.origin, holder->at);
    visit(Memory{band.base, band.view.narrowed(*part).moved_to(at)});
  }
}

/// A rank's tensor in one of the files.
struct Spot {
  int rank = 0;
  int tp_index = 0;
  WeightFile* file = nullptr;
  std::size_t entry = 0;
};

/// The shares that the files need. Shares of columns are read together, as whole runs of rows.
std::vector<Box> boxes_to_read(const Slicing& slicing, std::span<const Spot> spots) {
  std::vector<Box> boxes;
  for (const Share& share : slicing.shares) {
    const auto holds = [&](const Spot& spot) { return share.holder(spot.tp_index) != nullptr; };
    if (std::ranges::any_of(spots, holds)) boxes.push_back(share.box);
  }
  if (slicing.axis <= 0 || boxes.empty()) return boxes;
  const Range hull{boxes.front().origin[slicing.axis], boxes.back().along(slicing.axis).end};
  return {boxes.front().with(slicing.axis, hull)};
}

void add_digests(const Placement& placement, std::size_t tensor, std::span<const Spot> spots,
                 const Memory& band, TensorDigests& digests) {
  for (const Share& share : placement.tensors[tensor].slicing->near(band.view.box)) {
    const int rank = first_holder(placement, tensor, share);
    const auto part = intersect(share.box, band.view.box);
    if (part && std::ranges::count(spots, rank, &Spot::rank) > 0)
      digests.add(tensor, band.narrowed(*part));
  }
}

void write_to_spot(const Slicing& slicing, const Spot& spot, const Memory& band) {
  const int tp_index = spot.tp_index;
  if (!cuts_rows(slicing, band.view.box)) {
    return for_each_part_held(slicing, tp_index, band,
                              [&](const Memory& part) { spot.file->write(spot.entry, part); });
  }
  // The rank's own rows are put together first, so that they take one write.
  const Range columns{0, slicing.shapes[tp_index][slicing.axis]};
  const View view = View::dense(band.view.box.with(slicing.axis, columns), band.view.dtype);
  thread_local std::vector<std::byte> buffer;
  if (std::ssize(buffer) < view.bytes()) buffer = std::vector<std::byte>(view.bytes());
  if (slicing.padding[tp_index]) std::fill_n(buffer.begin(), view.bytes(), std::byte{0});
  const Memory rows{buffer.data(), view};
  for_each_part_held(slicing, tp_index, band, [&](const Memory& part) {
    copy_elements(part, rows.narrowed(part.view.box));
  });
  spot.file->write(spot.entry, rows);
}

}  // namespace

void write_in_bands(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
                    std::span<const PlannedFile> planned, OutputFolder& folder,
                    TensorDigests* digests, std::vector<Manifest::RankFile>& records) {
  std::deque<WeightFile> files;
  std::map<std::size_t, std::vector<Spot>> spots_by_tensor;
  for (const PlannedFile& file : planned) {
    files.emplace_back(folder.add_file(file.name), file, checkpoint, placement);
    const int tp_index = placement.mesh.tp_index_of(file.rank);
    for (std::size_t entry = 0; entry < file.tensors.size(); ++entry)
      spots_by_tensor[file.tensors[entry]].push_back({file.rank, tp_index, &files.back(), entry});
    mover.job().poll(mover.bytes_read(), true, "creating files");
  }
  const auto write = [&](std::size_t tensor, const Memory& band) {
    const std::vector<Spot>& spots = spots_by_tensor.at(tensor);
    if (digests != nullptr) add_digests(placement, tensor, spots, band, *digests);
    for (const Spot& spot : spots) write_to_spot(*placement.tensors[tensor].slicing, spot, band);
  };
  BandStream stream(mover, BandStream::Turns::alone, "writing");
  for (const auto& [tensor, spots] : spots_by_tensor) {
    const PlacedTensor& placed = placement.tensors[tensor];
    for (const Box& box : boxes_to_read(*placed.slicing, spots)) {
      stream.add({{&mover, &checkpoint.tensors[tensor], placed.dtype}}, box,
                 [&write, i = tensor](std::span<const Memory> bands) { write(i, bands[0]); });
    }
  }
  stream.finish();
  finish_files(mover.job(), mover.pool(), files, mover.bytes_read(), records);
}

}  // namespace tpload
