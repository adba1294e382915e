#include "backends/http/remote_file.h"

#include <curl/curl.h>

#include <cinttypes>
#include <cstring>

#include "backends/http/retries.h"
#include "core/errors.h"
#include "core/worker_pool.h"

namespace tpload::http {
namespace {

/// It usually holds a safetensors header or, from the other end, a zip directory.
constexpr int64_t kEndBytes = 64 * kKiB;

/// What is fetched along with a small read, or between two, to spare a request.
constexpr int64_t kSpareBytes = 2 * kKiB;

Error replaced_error() {
  return failure("was replaced or removed during the load; wait until the upload is done, and ",
                 "load again");
}

Error ranges_ignored_error() {
  return failure("the server ignores Range requests; serve it from one that honours them, or ",
                 "download it");
}

struct SentRange {
  Range range;
  int64_t size = 0;  ///< Of the whole file.
};

/// What a 206 reply holds, which must be a first part of `asked`.
SentRange sent_range(const Reply& reply, Range asked) {
  const std::string text = reply.header("content-range");
  std::array<int64_t, 3> numbers{-1, -1, -1};
  auto& [first, last, size] = numbers;
  std::sscanf(text.c_str(), "bytes %18" SCNd64 "-%18" SCNd64 "/%18" SCNd64, &first, &last, &size);
  const int64_t length = parse_integer(reply.header("content-length")).value_or(last + 1 - first);
  if (first == asked.begin && last >= first && last < std::min(asked.end, size) &&
      length <= last + 1 - first) {
    return {{first, last + 1}, size};
  }
  throw failure("the server sent the range ", in_quotes(text), " for bytes ", asked.begin, " to ",
                asked.end, "; check it and any proxy, or download the file");
}

void require_plain_bytes(const Reply& reply) {
  const std::string encoding = reply.header("content-encoding");
  // S3 repeats how an object was uploaded, which says nothing of its bytes.
  if (encoding.empty() || encoding == "identity" || encoding == "aws-chunked") return;
  throw failure("the server sends it with the encoding ", in_quotes(encoding),
                "; store it uncompressed");
}

/// 0 if the reply does not say.
int64_t modified_ns(const Reply& reply) {
  constexpr int64_t kLatestSecond = 9'000'000'000;
  const int64_t seconds = curl_getdate(reply.header("last-modified").c_str(), nullptr);
  return std::clamp<int64_t>(seconds, 0, kLatestSecond) * 1'000'000'000;
}

}  // namespace

RemoteFile::RemoteFile(const RemoteStore& store, std::string path)
    : File(std::move(path)), store_(store), keeps_reads_(true) {
  fetch_start();
}

RemoteFile::RemoteFile(const RemoteStore& store, std::string path, Stamp known)
    : File(std::move(path)),
      store_(store),
      stamp_(std::move(known)),
      keeps_reads_(false),
      shortcut_(stamp_.found_at) {}

Reply RemoteFile::ask_for(Range range, const Place& place) const {
  Request last;
  const auto make_request = [&] {
    last = store_.request_for(path());
    last.headers.push_back(cat("Range: bytes=", range.begin, '-', range.end - 1));
    // A weak tag matches nothing here, so it is only compared with the reply's.
    if (stamp_.tag.starts_with('"')) last.headers.push_back("If-Match: " + stamp_.tag);
    last.place_body = [&](const Reply& reply) {
      require_plain_bytes(reply);
      return place(reply);
    };
    const std::lock_guard lock(mutex_);
    last.shortcut = shortcut_;
    return last;
  };
  const auto mends = [&](const Reply& reply) {
    const bool has_expired = is_answer(reply) && reply.status != 412 && !last.shortcut.empty();
    if (!has_expired) return store_.mends(path(), reply);
    const std::lock_guard lock(mutex_);
    if (shortcut_ == last.shortcut) shortcut_.clear();
    return true;
  };
  Reply reply = fetch(make_request, mends);
  const std::lock_guard lock(mutex_);
  if (reply.succeeded() && reply.url != last.url && reply.url != last.shortcut)
    shortcut_ = reply.url;
  return reply;
}

void RemoteFile::fetch_start() {
  std::string start(kEndBytes, '\0');
  int64_t size = 0;
  const Reply reply = ask_for({0, kEndBytes}, [&](const Reply& head) {
    const auto all = std::as_writable_bytes(std::span(start));
    if (head.status != 206) return all;
    const SentRange sent = sent_range(head, {0, kEndBytes});
    size = sent.size;
    return all.first(sent.range.size());
  });
  const bool is_empty = reply.status == 416;
  if (!reply.succeeded() && !is_empty) throw failure(store_.explain(reply));
  if (reply.overflowed) throw ranges_ignored_error();
  stamp_ = {.size = reply.status == 206 ? size : reply.placed,
            .modified_ns = modified_ns(reply),
            .tag = reply.header("etag"),
            .found_at = shortcut_};
  start.resize(reply.placed);
  kept_.emplace(0, std::move(start));
}

void RemoteFile::require_own_version(const Reply& reply, int64_t size) const {
  const std::string tag = reply.header("etag");
  const int64_t modified = modified_ns(reply);
  const bool differs =
      !tag.empty() && !stamp_.tag.empty()
          ? tag != stamp_.tag
          : modified != 0 && stamp_.modified_ns != 0 && modified != stamp_.modified_ns;
  if (differs || size != stamp_.size) throw replaced_error();
}

void RemoteFile::fetch_into(Range range, std::byte* target) const {
  // A body that was cut short goes on where it ended.
  while (range.size() > 0) {
    const Reply reply = ask_for(range, [&](const Reply& head) {
      if (head.status != 206) {
        require_own_version(head, stamp_.size);
        throw ranges_ignored_error();
      }
      const SentRange sent = sent_range(head, range);
      require_own_version(head, sent.size);
      return std::span(target, sent.range.size());
    });
    if (is_answer(reply) && (reply.status == 404 || reply.status == 412 || reply.status == 416))
      throw replaced_error();
    if (!reply.succeeded()) throw failure(store_.explain(reply));
    if (reply.overflowed) throw ranges_ignored_error();
    range.begin += reply.placed;
    target += reply.placed;
  }
}

const char* RemoteFile::find_kept(Range range) const {
  // Few overlap, so one of the last few to start before it holds it, if any does.
  constexpr int kMostTried = 8;
  const std::lock_guard lock(mutex_);
  auto kept = kept_.upper_bound(range.begin);
  for (int tried = 0; tried < kMostTried && kept != kept_.begin(); ++tried) {
    const auto& [begin, bytes] = *--kept;
    if (range.end <= begin + std::ssize(bytes)) return bytes.data() + (range.begin - begin);
  }
  return nullptr;
}

void RemoteFile::fetch_and_keep(Range range) const {
  std::string bytes(range.size(), '\0');
  fetch_into(range, reinterpret_cast<std::byte*>(bytes.data()));
  const std::lock_guard lock(mutex_);
  kept_.emplace(range.begin, std::move(bytes));
}

void RemoteFile::read_into(Range range, std::byte* target) const {
  if (range.size() == 0) return;
  if (keeps_reads_ && range.size() <= kEndBytes && find_kept(range) == nullptr) {
    const bool is_at_end = range.end == size();
    fetch_and_keep({is_at_end ? std::max<int64_t>(size() - kEndBytes, 0) : range.begin,
                    std::min(range.end + kSpareBytes, size())});
  }
  if (const char* kept = find_kept(range)) {
    std::memcpy(target, kept, range.size());
  } else {
    fetch_into(range, target);
  }
}

void RemoteFile::expect_reads(const std::vector<Range>& expected) const {
  constexpr int kAtOnce = 16;
  std::vector<Range> ranges = expected;
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Range> merged;
  for (Range range : ranges) {
    range.end = std::min(range.end, size());
    if (range.size() <= 0 || find_kept(range) != nullptr) continue;
    if (merged.empty() || range.begin > merged.back().end + kSpareBytes ||
        merged.back().size() > kMiB) {
      merged.push_back(range);
    }
    merged.back().end = std::max(merged.back().end, range.end);
  }
  run_on_threads(merged.size(), kAtOnce, [&](std::size_t i) { fetch_and_keep(merged[i]); });
}

}  // namespace tpload::http
