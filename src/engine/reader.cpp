#include "engine/reader.h"

#include <climits>

#include "device/copy.h"
#include "device/host_memory.h"
#include "device/sums.h"
#include "engine/products.h"

namespace tpload {
namespace {

constexpr int64_t kAlignment = File::kDirectAlignment;

/// A window of a cached file stays in the core's own cache between the read and the copy.
constexpr int64_t kCachedWindow = 256 * kKiB;

/// Between two tensors of a remote file, only the records of a zip are worth fetching for nothing.
constexpr int64_t kRemoteGap = 2 * kKiB;

/// Within a tensor, a shorter run does not repay a request of its own.
constexpr int64_t kShortestRemoteRun = 256 * kKiB;

Range hull(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

}  // namespace

Range bytes_covered(std::span<const Read> reads) {
  Range covered = reads.front().view.byte_range();
  for (const Read& read : reads) covered = hull(covered, read.view.byte_range());
  return covered;
}

Bounce::Bounce(int64_t most_bytes)
    : bytes(round_down(most_bytes, kAlignment)), memory(map_host_memory(bytes)) {}

Reader::Reader(SourceFiles& files, FactorCache& factors, Observer* observer,
               std::span<const Target> targets, bool targets_on_host, Bounce bounce)
    : files_(files),
      factors_(factors),
      observer_(observer),
      targets_(targets),
      targets_on_host_(targets_on_host),
      bounce_(std::move(bounce)) {}

int64_t Reader::window_bytes(Access access, bool composing) const {
  const int64_t room = round_down(bounce_.bytes / (composing ? 2 : 1), kAlignment) - 2 * kAlignment;
  return access == Access::cached ? std::min(room, kCachedWindow) : room;
}

std::vector<std::span<const Read>> Reader::group(std::span<const Read> reads) const {
  std::vector<std::span<const Read>> runs;
  for (auto first = reads.begin(); first != reads.end();) {
    const Access access = files_.access(first->piece->file);
    const int64_t longest = access == Access::cached ? 2 * kMiB : window_bytes(access, false);
    const int64_t widest_gap = access == Access::remote ? kRemoteGap : cheap_gap(false);
    const auto may_follow = [&](const Piece& piece) {
      return piece.file == first->piece->file && !piece.is_composed() &&
             !first->piece->is_composed();
    };
    Range covered = first->view.byte_range();
    auto last = first + 1;
    for (; last != reads.end() && may_follow(*last->piece); ++last) {
      const Range wider = hull(covered, last->view.byte_range());
      const int64_t gap = wider.size() - covered.size() - last->view.span();
      if (wider.size() > longest || (access != Access::cached && gap > widest_gap)) break;
      covered = wider;
    }
    runs.emplace_back(first, last);
    first = last;
  }
  return runs;
}

int64_t Reader::run(std::span<const Read> reads, std::byte* staging) {
  const auto path = [&] { return printable(files_.path(file_index_)); };
  return within(path, [&] {
    file_index_ = -1;
    use_file(reads.front().piece->file);
    if (access_ != Access::cached && reads.size() > 1) fetch(bytes_covered(reads));
    int64_t bytes = 0;
    for (const Read& read : reads) {
      const Outlet outlet = outlet_for(read, staging, reads.front().landing);
      if (read.piece->is_composed()) {
        compose(read, outlet);
      } else {
        transfer(read.view, outlet);
      }
      bytes += read.view.box.elements() * read.piece->stored_width();
    }
    return bytes;
  });
}

int64_t Reader::run_verbatim(std::span<const Read> reads, Range stored, std::byte* target) {
  const auto path = [&] { return printable(files_.path(file_index_)); };
  return within(path, [&] {
    file_index_ = -1;
    use_file(reads.front().piece->file);
    read_stored(stored, target);
    int64_t bytes = 0;
    for (const Read& read : reads) {
      Memory landed{target, read.view};
      landed.view.offset -= stored.begin;
      observe(landed, {.target = &targets_[read.slot]});
      bytes += std::min(read.view.bytes(), stored.size());
    }
    return bytes;
  });
}

void Reader::use_file(int file) {
  if (file == file_index_) return;
  file_index_ = file;
  file_ = files_.open(file);
  access_ = files_.access(file);
  fetched_ = {};
}

Reader::Outlet Reader::outlet_for(const Read& read, std::byte* staging, int64_t first_landing) {
  const Target& target = targets_[read.slot];
  const DType dtype = read.view.dtype;
  if (!targets_on_host_) {
    destinations_ = {{staging, View::dense(read.view.box, dtype, read.landing - first_landing)}};
    return {destinations_, &target};
  }
  destinations_.clear();
  bool is_kept = false;
  for (const auto& [box, at, outbox_offset] : read.deliveries) {
    if (outbox_offset) destinations_.push_back({staging, View::dense(box, dtype, *outbox_offset)});
    if (!at) continue;
    const Memory own = target.part(*at, box.shape);
    destinations_.push_back({own.base, own.view.moved_to(box.origin)});
    is_kept = true;
  }
  return {destinations_, &target, is_kept};
}

void Reader::compose(const Read& read, const Outlet& outlet) {
  const Box& box = read.view.box;
  // A product is fastest on windows of many rows. Only a cached file can be read in such blocks.
  if (read.piece->products.empty() || access(read) != Access::cached)
    return compose_block(*read.piece, box, outlet);
  constexpr int64_t kBlockColumns = 4096;
  const int last = box.ndim() - 1;
  const Range all = box.along(last);
  for (int64_t begin = all.begin; begin < all.end; begin += kBlockColumns) {
    const Range columns{begin, std::min(begin + kBlockColumns, all.end)};
    compose_block(*read.piece, box.with(last, columns), outlet);
  }
}

void Reader::compose_block(const Piece& piece, const Box& block, const Outlet& outlet) {
  const int64_t quarter = bounce_.bytes / 4;
  const std::vector<Piece>& terms = piece.terms;
  for_each_window(View::dense(block, piece.view.dtype), quarter, [&](const View& window) {
    const Memory result{bounce_.memory.get() + 2 * quarter, View::dense(window.box, window.dtype)};
    const Memory term{result.base + quarter, result.view};
    gather(terms.empty() ? piece : terms.front(), result);
    for (std::size_t i = 1; i < terms.size(); ++i) {
      gather(terms[i], term);
      add_scaled(reinterpret_cast<const float*>(term.data()), terms[i].scale, window.box.elements(),
                 reinterpret_cast<float*>(result.data()));
    }
    for (const Product& product : piece.products) {
      add_product(product, block, result, factors_,
                  [this](const Piece& factor, const Memory& panel) { gather(factor, panel); });
    }
    deliver(result, outlet);
  });
}

void Reader::gather(const Piece& piece, const Memory& memory) {
  use_file(piece.file);
  for_each_unshuffled(piece.view, piece.shuffle, memory, [&](const View& from, const Memory& to) {
    transfer(from, {{&to, 1}});
  });
}

void Reader::transfer(const View& stored, const Outlet& outlet) {
  // An observer gets small windows, which are still in the cache.
  if (!is_observed() && read_in_place(stored, outlet)) return;
  const int64_t run = stored.run();
  const int64_t gaps = stored.span() - stored.bytes();
  const bool skips_gaps =
      gaps > 0 && (gaps / (stored.bytes() / run) >= cheap_gap(access_ == Access::cached) * 7 / 8 ||
                   (access_ == Access::remote && run >= kShortestRemoteRun));
  const int64_t longest = window_bytes(access_, outlet.target == nullptr);
  for_each_window(stored, skips_gaps ? std::min(run, longest) : longest, [&](const View& window) {
    if (read_in_place(window, outlet) || scatter_rows(window, outlet)) return;
    if (hull(fetched_, window.byte_range()) != fetched_) fetch(window.byte_range());
    Memory source{bounce_.memory.get(), window};
    source.view.offset -= fetched_.begin;
    deliver(source, outlet);
  });
}

/// From the file straight to the only destination, if no cast or rearranging is needed.
bool Reader::read_in_place(const View& window, const Outlet& outlet) {
  if (outlet.destinations.size() != 1 || access_ == Access::direct || fetched_.end > window.offset)
    return false;
  const Memory& only = outlet.destinations.front();
  if (only.view.dtype != window.dtype || !window.is_dense() || !only.view.box.contains(window.box))
    return false;
  const Memory part = only.narrowed(window.box);
  if (!part.view.is_dense()) return false;
  file_->read_into({window.offset, window.offset + window.bytes()}, part.data());
  files_.count_read(window.bytes());
  observe(part, outlet);
  return true;
}

/// A cached band of whole rows goes straight to the places of its columns, if they are wide enough.
bool Reader::scatter_rows(const View& window, const Outlet& outlet) {
  constexpr int64_t kNarrowestRun = kKiB;
  if (access_ != Access::cached || window.box.ndim() != 2 || !window.is_dense()) return false;
  const int64_t rows = window.box.shape[0];
  const int64_t columns = std::ssize(outlet.destinations);
  if (rows * columns > IOV_MAX) return false;
  places_.resize(rows * columns);
  int64_t next_column = window.box.origin[1];
  for (int64_t i = 0; i < columns; ++i) {
    const Memory& destination = outlet.destinations[i];
    const Box box = window.box.with(1, destination.view.box.along(1));
    const int64_t run = box.shape[1] * width(window.dtype);
    if (box.origin[1] != next_column || run < kNarrowestRun ||
        !destination.view.box.contains(box) || destination.view.dtype != window.dtype ||
        destination.view.strides[1] != width(window.dtype)) {
      return false;
    }
    next_column += box.shape[1];
    std::byte* first = destination.narrowed(box).data();
    for (int64_t row = 0; row < rows; ++row) {
      places_[row * columns + i] = {first + row * destination.view.strides[0],
                                    static_cast<std::size_t>(run)};
    }
  }
  // After a short or failed read, the plain way retries, or says what is wrong.
  if (next_column != window.box.along(1).end || !file_->read_scattered(window.offset, places_))
    return false;
  files_.count_read(window.bytes());
  for (const Memory& destination : outlet.destinations)
    observe(destination.narrowed(window.box.with(1, destination.view.box.along(1))), outlet);
  return true;
}

void Reader::deliver(const Memory& source, const Outlet& outlet) const {
  const Target* target = outlet.target;
  for (const Memory& destination : outlet.destinations) {
    const auto common = intersect(destination.view.box, source.view.box);
    if (!common) continue;
    const bool finite = copy_elements(source.narrowed(*common), destination.narrowed(*common));
    if (!finite && target != nullptr && target->must_stay_finite)
      throw overflow_error(*target->name, destination.view.dtype);
  }
  observe(source, outlet);
}

void Reader::observe(const Memory& read, const Outlet& outlet) const {
  if (is_observed() && outlet.target != nullptr)
    observer_->on_read(*outlet.target, read, outlet.is_kept);
}

void Reader::fetch(Range range) {
  const int64_t lead = access_ == Access::direct ? range.begin % kAlignment : 0;
  read_stored(range, bounce_.memory.get() + lead);
  fetched_ = {range.begin - lead, range.end};
}

/// For a direct read, `target` lies as far into its page as `range` does.
void Reader::read_stored(Range range, std::byte* target) {
  const int64_t lead = access_ == Access::direct ? range.begin % kAlignment : 0;
  if (access_ == Access::direct) {
    file_->read_aligned(range, target - lead);
  } else {
    file_->read_into(range, target);
  }
  files_.count_read(lead + range.size());
}

}  // namespace tpload
