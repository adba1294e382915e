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

}  // namespace

BandWriter::BandWriter(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
                       std::span<const PlannedFile> planned, OutputFolder& folder,
                       TensorDigests* digests)
    : mover_(mover), checkpoint_(checkpoint), placement_(placement), digests_(digests) {
  for (const PlannedFile& file : planned) {
    files_.emplace_back(folder.add_file(file.name), file, checkpoint, placement);
    for (std::size_t entry = 0; entry < file.tensors.size(); ++entry)
      spots_[file.tensors[entry]].push_back({file.rank, &files_.back(), entry});
    mover.job().poll(mover.bytes_read(), true, "creating files");
  }
}

void BandWriter::write(std::vector<Manifest::RankFile>& records) {
  BandStream stream(mover_.job(), mover_.settings().staging, BandStream::Turns::alone, "writing");
  for (const auto& wanted : spots_) {
    const std::size_t tensor = wanted.first;
    const BandStream::Input input{&mover_, &checkpoint_.tensors[tensor],
                                  placement_.tensors[tensor].dtype};
    for (const Box& box : boxes_to_read(tensor)) {
      stream.add({input}, box, [this, tensor](std::span<const Memory> bands) {
        if (digests_ != nullptr) add_digests(tensor, bands[0]);
        for (const Spot& spot : spots_.at(tensor)) write_band(tensor, spot, bands[0]);
      });
    }
  }
  stream.finish();
  finish_files(mover_.job(), mover_.pool(), files_, mover_.bytes_read(), records);
}

/// The shares that the files need. Shares of columns are read together, as whole runs of rows.
std::vector<Box> BandWriter::boxes_to_read(std::size_t tensor) const {
  const Slicing& slicing = *placement_.tensors[tensor].slicing;
  std::vector<Box> boxes;
  for (const Share& share : slicing.shares) {
    const auto holds = [&](const Spot& spot) {
      return share.holder(placement_.mesh.tp_index_of(spot.rank)) != nullptr;
    };
    if (std::ranges::any_of(spots_.at(tensor), holds)) boxes.push_back(share.box);
  }
  if (slicing.axis <= 0 || boxes.empty()) return boxes;
  const Range hull{boxes.front().origin[slicing.axis], boxes.back().along(slicing.axis).end};
  return {boxes.front().with(slicing.axis, hull)};
}

void BandWriter::add_digests(std::size_t tensor, const Memory& band) const {
  for (const Share& share : placement_.tensors[tensor].slicing->near(band.view.box)) {
    const int rank = first_holder(placement_, tensor, share);
    const auto part = intersect(share.box, band.view.box);
    if (part && std::ranges::count(spots_.at(tensor), rank, &Spot::rank) > 0)
      digests_->add(tensor, band.narrowed(*part));
  }
}

void BandWriter::write_band(std::size_t tensor, const Spot& spot, const Memory& band) const {
  const Slicing& slicing = *placement_.tensors[tensor].slicing;
  const int tp_index = placement_.mesh.tp_index_of(spot.rank);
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

}  // namespace tpload
