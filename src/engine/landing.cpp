#include "engine/landing.h"

#include "core/lists.h"
#include "schedule/chunks.h"

namespace tpload {
namespace {

constexpr int64_t kPage = File::kDirectAlignment;

/// Copying this much on the host takes as long as queueing an upload.
constexpr int64_t kBytesPerUpload = 64 * kKiB;

/// From the page cache, so that every thread has a part of a round.
constexpr int64_t kLongestCachedTask = kMiB;

int64_t landing_bytes(std::span<const Read> run) {
  return run.back().landing + round_up(run.back().view.bytes(), kStagingAlignment) -
         run.front().landing;
}

/// How often the reads lie otherwise in their file than on the GPU.
int64_t count_breaks(std::span<const Read> run) {
  int64_t breaks = 0;
  for (std::size_t i = 1; i < run.size(); ++i) {
    const int64_t in_file = run[i].view.offset - run[i - 1].view.offset;
    breaks += in_file != run[i].landing - run[i - 1].landing ? 1 : 0;
  }
  return breaks;
}

}  // namespace

Landing::Landing(const Round& round, const Reader& reader)
    : spare_(std::max(round.landing_bytes, 4 * kPage)) {
  for (const std::span<const Read> run : reader.group(round.reads)) {
    if (!add_verbatim(run, reader)) add_packed(run);
  }
}

bool Landing::add_verbatim(std::span<const Read> run, const Reader& reader) {
  const Access access = reader.access(run.front());
  const bool cached = access == Access::cached;
  const auto is_as_stored = [](const Read& read) {
    return !read.piece->is_composed() && read.view.is_dense();
  };
  // An observer of a cached file gets small windows instead, which are still in the core's cache.
  if ((cached && reader.is_observed()) || !std::ranges::all_of(run, is_as_stored) ||
      count_breaks(run) > (cached ? 0 : landing_bytes(run) / kBytesPerUpload)) {
    return false;
  }
  const Range stored = bytes_covered(run);
  const bool direct = access == Access::direct;
  const int64_t offset = direct ? round_up(filled_, kPage) + stored.begin % kPage : filled_;
  const int64_t end = round_up(offset + stored.size(), direct ? kPage : kStagingAlignment);
  const int64_t extra = end - filled_ - landing_bytes(run);
  if (extra > spare_) return false;
  spare_ -= extra;
  filled_ = end;

  const int64_t step = cached && run.size() == 1 ? kLongestCachedTask : stored.size();
  for (int64_t at = stored.begin; at < stored.end; at += step)
    tasks_.push_back({run, {at, std::min(at + step, stored.end)}, offset + at - stored.begin});
  for (const Read& read : run) add_upload(read, offset + read.view.offset - stored.begin);
  return true;
}

void Landing::add_packed(std::span<const Read> run) {
  tasks_.push_back({run, {}, filled_});
  for (const Read& read : run) add_upload(read, filled_ + read.landing - run.front().landing);
  filled_ += landing_bytes(run);
}

void Landing::add_upload(const Read& read, int64_t pinned_offset) {
  const int64_t end = pinned_offset + read.view.bytes();
  if (!uploads_.empty() &&
      read.landing - uploads_.back().landing == pinned_offset - uploads_.back().pinned.begin) {
    uploads_.back().pinned.end = end;
  } else {
    uploads_.push_back({read.landing, {pinned_offset, end}});
  }
}

std::vector<Passage> Landing::uploads(std::byte* device, const std::byte* pinned) const {
  return transformed(uploads_, [&](const Upload& upload) {
    return Passage{device + upload.landing, pinned + upload.pinned.begin, upload.pinned.size()};
  });
}

}  // namespace tpload
