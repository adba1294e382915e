#include "pipeline/live/guards.h"

#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "core/grid.h"
#include "core/wire.h"
#include "pipeline/check/digest.h"
#include "pipeline/check/held_bands.h"

namespace tpload {
namespace {

/// The first box that somebody wants and nobody holds.
std::optional<Box> first_hole(const LogicalTensor& tensor, const Slicing& slicing) {
  int64_t held = 0;
  for (const Piece& piece : tensor.pieces) held += piece.view.box.elements();
  if (held == tensor.shape.product()) return std::nullopt;
  Grid grid;
  for (const Piece& piece : tensor.pieces) grid.add_edges(piece.view.box);
  for (const Share& share : slicing.shares) grid.add_edges(share.box);
  for (const Share& share : slicing.shares) {
    for (const Box& cell : grid.cells_of(share.box)) {
      const auto holds = [&](const Piece& piece) { return piece.view.box.contains(cell); };
      if (std::ranges::none_of(tensor.pieces, holds)) return cell;
    }
  }
  return std::nullopt;
}

struct MatrixSample {
  std::string name;
  Digest digest = 0;

  auto fields() { return std::tie(name, digest); }
};

std::vector<MatrixSample> sample_plain_matrices(Mover& mover, const Offer& own) {
  constexpr int64_t kSampled = 256;
  std::map<int, std::unique_ptr<Device>> devices;
  std::vector<HeldTensor> rows;
  std::vector<MatrixSample> samples;
  for (std::size_t i = 0; i < own.holdings.size(); ++i) {
    const Holding& holding = own.holdings[i];
    Box row = holding.view.box;
    if (!holding.is_plain || row.ndim() < 2 || row.elements() == 0) continue;
    for (int axis = 0; axis < row.ndim(); ++axis)
      row.shape[axis] = std::min(row.shape[axis], axis + 1 < row.ndim() ? 1 : kSampled);
    const Slot::Storage& storage = own.storages[i];
    std::unique_ptr<Device>& device = devices[storage.gpu];
    if (!device) device = mover.open_device(storage.gpu);
    rows.push_back({i, {storage.data, holding.view.narrowed(row)}, {}, storage.gpu, device.get()});
    samples.push_back({holding.names.front()});
  }
  std::mutex mutex;
  for_each_held_band(mover.job(), mover.pool(), rows, mover.settings().staging, "comparing",
                     [&](std::size_t i, const Memory& band) {
                       const Digest digest = digest_box(band, rows[i].memory.view.box.shape);
                       const std::lock_guard lock(mutex);
                       samples[i].digest += digest;
                     });
  return samples;
}

}  // namespace

void require_holders(const Checkpoint& source, const Placement& placement) {
  std::set<std::size_t> named;
  std::vector<std::string> holes;
  for (const PlacedTensor& placed : placement.tensors) {
    const LogicalTensor& tensor = source.tensors[placed.stored];
    const std::optional<Box> hole = first_hole(tensor, *placed.slicing);
    if (hole && named.insert(placed.stored).second)
      holes.push_back(cat(printable(tensor.name), *hole));
  }
  if (holes.empty()) return;
  throw refusal("no rank holds ", join(holes, ", ", 4),
                "; pass the source on every rank that has a part of it");
}

void require_apart(const Offer& own, const std::vector<Slot>& targets) {
  struct Extent {
    std::byte* begin = nullptr;
    std::byte* end = nullptr;
    const std::string* name = nullptr;
    bool is_target = false;
  };
  std::vector<Extent> extents;
  const auto add = [&](std::byte* data, const View& view, const std::string& name, bool is_target) {
    if (view.bytes() > 0) extents.push_back({data, data + view.span(), &name, is_target});
  };
  for (std::size_t i = 0; i < own.holdings.size(); ++i)
    add(own.storages[i].data, own.holdings[i].view, own.holdings[i].names.front(), false);
  for (const Slot& slot : targets) {
    if (slot.storage) add(slot.storage->data, slot.memory().view, slot.name, true);
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  std::array<Extent, 2> furthest;  // Of the source, and of the target.
  for (const Extent& each : extents) {
    Extent& own_side = furthest[each.is_target ? 1 : 0];
    if (std::less()(own_side.end, each.end)) own_side = each;
    if (!std::less()(each.begin, furthest[each.is_target ? 0 : 1].end)) continue;
    throw refusal("the target's ", in_quotes(*furthest[1].name),
                  " shares memory with the source's ", in_quotes(*furthest[0].name),
                  ", which is never changed; give it its own");
  }
}

void require_true_replicas(Mover& mover, const Offer& own) {
  Job& job = mover.job();
  const auto find_odd = [&](const std::vector<std::string>& by_rank) {
    std::unordered_map<std::string, std::pair<int, Digest>> first;
    for (int rank = 0; rank < job.size(); ++rank) {
      for (const auto& [name, digest] : from_wire<std::vector<MatrixSample>>(by_rank[rank])) {
        const auto [earlier, its_digest] = first.try_emplace(name, rank, digest).first->second;
        if (its_digest == digest) continue;
        return cat("the source's ", in_quotes(name), " differs between ", job.describe(earlier),
                   " and ", job.describe(rank));
      }
    }
    return std::string();
  };
  const std::string odd = job.reduce(to_wire(sample_plain_matrices(mover, own)), find_odd);
  if (odd.empty()) return;
  throw refusal(odd, ", though a plain tensor is taken as whole; pass slices as DTensors, or as ",
                "load returned them");
}

}  // namespace tpload
