#include "engine/reader.h"

#include "device/copy.h"
#include "device/host_memory.h"

namespace tpload {
namespace {

constexpr int64_t kAlignment = File::kDirectAlignment;

/// A window of a cached file stays in the core's own cache between the read and the copy.
constexpr int64_t kCachedWindow = 256 * kKiB;

/// Unwanted bytes that are worth reading through, to save a request.
constexpr int64_t cheap_gap(Access access) { return access == Access::cached ? 4 * kKiB : kMiB; }

Range hull(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

}  // namespace

Reader::Reader(SourceFiles& files, const ReadObserver& observer, std::span<const Target> targets,
               bool targets_on_host, int64_t bounce_bytes)
    : files_(files),
      observer_(observer),
      targets_(targets),
      targets_on_host_(targets_on_host),
      bounce_bytes_(round_down(bounce_bytes, kAlignment)),
      bounce_(map_host_memory(bounce_bytes_)) {}

int64_t Reader::window_bytes(Access access) const {
  const int64_t room = bounce_bytes_ - 2 * kAlignment;
  return access == Access::cached ? std::min(room, kCachedWindow) : room;
}

std::vector<std::span<const Read>> Reader::group(std::span<const Read> reads) const {
  std::vector<std::span<const Read>> runs;
  for (auto first = reads.begin(); first != reads.end();) {
    const Access access = files_.access(first->file);
    const int64_t longest = access == Access::cached ? 2 * kMiB : window_bytes(access);
    Range covered = first->view.byte_range();
    auto last = first + 1;
    for (; last != reads.end() && last->file == first->file; ++last) {
      const Range wider = hull(covered, last->view.byte_range());
      const int64_t gap = wider.size() - covered.size() - last->view.span();
      if (wider.size() > longest || (access != Access::cached && gap > cheap_gap(access))) break;
      covered = wider;
    }
    runs.emplace_back(first, last);
    first = last;
  }
  return runs;
}

int64_t Reader::run(std::span<const Read> reads, std::byte* outbox) {
  const int index = reads.front().file;
  const auto path = [&] { return printable(files_.path(index)); };
  return within(path, [&] {
    const std::shared_ptr<const File> file = files_.open(index);
    file_index_ = index;
    file_ = file.get();
    access_ = files_.access(index);
    fetched_ = {};
    if (access_ != Access::cached && reads.size() > 1) {
      Range covered = reads.front().view.byte_range();
      for (const Read& read : reads) covered = hull(covered, read.view.byte_range());
      fetch(covered);
    }
    int64_t bytes = 0;
    for (const Read& read : reads) {
      carry_out(read, outbox);
      bytes += read.view.bytes();
    }
    return bytes;
  });
}

void Reader::carry_out(const Read& read, std::byte* outbox) {
  const Target& target = targets_[read.slot];
  destinations_.clear();
  for (const auto& [box, at, outbox_offset] : read.deliveries) {
    if (outbox_offset)
      destinations_.push_back({outbox, View::dense(box, read.view.dtype, *outbox_offset)});
    if (at && targets_on_host_) {
      const Memory own = target.part(*at, box.shape);
      destinations_.push_back({own.base, own.view.moved_to(box.origin)});
    }
  }

  // An observer gets small windows, which are still in the cache.
  if (observer_ || !read_in_place(read.view, target)) {
    const int64_t run = read.view.run();
    const int64_t gaps = read.view.span() - read.view.bytes();
    const bool skips_gaps =
        gaps > 0 && gaps / (read.view.bytes() / run) >= cheap_gap(access_) * 7 / 8;
    const int64_t window = window_bytes(access_);
    for_each_window(read.view, skips_gaps ? std::min(run, window) : window, [&](const View& part) {
      if (!read_in_place(part, target)) read_through_bounce(part, target);
    });
  }

  // A GPU casts later, where looking would take another kernel; here the values are still in cache.
  if (targets_on_host_ || !target.must_stay_finite) return;
  for (const Memory& staged : destinations_) {
    if (!stays_finite(staged, target.memory.view.dtype)) {
      throw overflow_error(*target.name, target.memory.view.dtype);
    }
  }
}

/// From the file straight to the only destination, if no cast or rearranging is needed.
bool Reader::read_in_place(const View& window, const Target& target) {
  if (destinations_.size() != 1 || access_ == Access::direct || fetched_.end > window.offset)
    return false;
  const Memory& only = destinations_.front();
  if (only.view.dtype != window.dtype || !window.is_dense() ||
      !only.view.box.contains(window.box)) {
    return false;
  }
  const Memory part = only.narrowed(window.box);
  if (!part.view.is_dense()) return false;
  file_->read({window.offset, window.offset + window.bytes()}, part.data());
  files_.count_read(window.bytes());
  if (observer_) observer_(target, file_index_, part);
  return true;
}

void Reader::read_through_bounce(const View& window, const Target& target) {
  const Range needed = window.byte_range();
  if (hull(fetched_, needed) != fetched_) fetch(needed);
  Memory source{bounce_.get(), window};
  source.view.offset -= fetched_.begin;
  if (observer_) observer_(target, file_index_, source);
  for (const Memory& destination : destinations_) {
    const auto common = intersect(destination.view.box, window.box);
    if (!common) continue;
    if (!copy_elements(source.narrowed(*common), destination.narrowed(*common)) &&
        target.must_stay_finite) {
      throw overflow_error(*target.name, destination.view.dtype);
    }
  }
}

void Reader::fetch(Range range) {
  if (access_ == Access::direct) {
    file_->read_aligned(range, bounce_.get());
    range.begin = round_down(range.begin, kAlignment);
  } else {
    file_->read(range, bounce_.get());
  }
  fetched_ = range;
  files_.count_read(range.size());
}

}  // namespace tpload
