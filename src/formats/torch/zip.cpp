#include "formats/torch/zip.h"

#include <algorithm>

#include "core/lists.h"
#include "formats/limits.h"

namespace tpload {
namespace {

using std::uint16_t;
using std::uint32_t;

constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kDirectoryEnd = "PK\x05\x06";
constexpr std::string_view kDirectoryEnd64 = "PK\x06\x06";
constexpr std::string_view kLocator64 = "PK\x06\x07";
constexpr int64_t kDirectoryEndBytes = 22;
constexpr int64_t kDirectoryEnd64Bytes = 56;
constexpr std::size_t kLocator64Bytes = 20;
constexpr int64_t kLongestDirectory = 48 * kMiB;

Error damaged_zip(std::string_view cause) {
  return failure("its zip ", cause, "; the file is damaged, so copy or download it again");
}

void expect_signature(ByteCursor& cursor, std::string_view signature) {
  if (cursor.take(signature.size()) != signature)
    throw damaged_zip("directory points at no record");
}

void widen_from_extra(std::string_view extra, std::initializer_list<int64_t*> fields) {
  for (ByteCursor cursor(extra, "zip directory"); cursor.rest().size() >= 4;) {
    const bool zip64 = cursor.get<uint16_t>() == 1;
    ByteCursor values(cursor.take(cursor.get<uint16_t>()), "zip directory");
    for (int64_t* field : fields) {
      if (zip64 && *field == kSeeZip64) *field = values.get_size();
    }
  }
}

}  // namespace

std::string ZipArchive::read(int64_t offset, int64_t bytes) const {
  if (offset + bytes > extent_.size()) throw damaged_zip("directory points past its end");
  return file_.read({extent_.begin + offset, extent_.begin + offset + bytes});
}

Range ZipArchive::find_directory() const {
  std::string tail;
  std::size_t at = std::string::npos;
  // The end record is last, unless a comment of up to 64 KiB follows it.
  for (const int64_t reach : {int64_t{128}, 65 * kKiB}) {
    const int64_t bytes = std::min(extent_.size(), reach);
    if (bytes < kDirectoryEndBytes) break;
    tail = read(extent_.size() - bytes, bytes);
    at = tail.rfind(kDirectoryEnd, bytes - kDirectoryEndBytes);
    if (at != std::string::npos && at >= kLocator64Bytes) break;
  }
  if (at == std::string::npos) {
    throw failure("is cut short: its ", extent_.size(), " bytes do not end in the zip directory ",
                  "that torch.save writes; copy or download it again");
  }
  if (at >= kLocator64Bytes && tail.compare(at - kLocator64Bytes, 4, kLocator64) == 0) {
    ByteCursor locator(std::string_view(tail).substr(at - kLocator64Bytes + 8), "zip directory");
    const std::string record = read(locator.get_size(), kDirectoryEnd64Bytes);
    ByteCursor end(record, "zip directory");
    expect_signature(end, kDirectoryEnd64);
    end.take(36);
    const int64_t size = end.get_size();
    const int64_t offset = end.get_size();
    return {offset, offset + size};
  }
  ByteCursor end(std::string_view(tail).substr(at + 12), "zip directory");
  const int64_t size = end.get<uint32_t>();
  const int64_t offset = end.get<uint32_t>();
  return {offset, offset + size};
}

ZipArchive::ZipArchive(const File& file, Range extent) : file_(file), extent_(extent) {
  const Range where = find_directory();
  if (where.size() > kLongestDirectory) {
    throw over_limit(kLongestDirectory / kMiB, "MiB for a zip directory");
  }
  const std::string directory = read(where.begin, where.size());
  for (ByteCursor cursor(directory, "zip directory"); !cursor.rest().empty();) {
    if (members_.size() == kMostTensorsInFile) throw over_limit(kMostTensorsInFile, "zip members");
    add_member(cursor);
  }
  starts_.push_back(where.begin);
  std::ranges::sort(starts_);
  if (std::ranges::adjacent_find(starts_) != starts_.end()) throw damaged_zip("members overlap");
  file.expect_reads(transformed(starts_, [&](int64_t start) {
    const int64_t begin = extent.begin + std::min(start, extent.size());
    return Range{begin, begin + kLocalHeaderBytes};
  }));
}

void ZipArchive::add_member(ByteCursor& cursor) {
  expect_signature(cursor, kDirectoryEntry);
  cursor.take(4);  // Versions.
  const bool encrypted = (cursor.get<uint16_t>() & 1U) != 0;
  const bool compressed = cursor.get<uint16_t>() != 0;
  cursor.take(8);  // Time and checksum.
  int64_t packed_size = cursor.get<uint32_t>();
  Member member{.size = cursor.get<uint32_t>()};
  const auto name_length = cursor.get<uint16_t>();
  const auto extra_length = cursor.get<uint16_t>();
  const auto comment_length = cursor.get<uint16_t>();
  cursor.take(8);  // Disk and attributes.
  member.header_offset = cursor.get<uint32_t>();
  const std::string_view name = cursor.take(name_length);
  widen_from_extra(cursor.take(extra_length), {&member.size, &packed_size, &member.header_offset});
  cursor.take(comment_length);
  member.stored_plainly = !encrypted && !compressed && packed_size == member.size;
  if (!members_.emplace(name, member).second) {
    throw damaged_zip(cat("holds ", in_quotes(name), " twice"));
  }
  starts_.push_back(member.header_offset);
}

std::optional<std::string> ZipArchive::name_ending(std::string_view suffix) const {
  for (const auto& [name, member] : members_) {
    if (name.ends_with(suffix)) return name;
  }
  return std::nullopt;
}

std::optional<Range> ZipArchive::find(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) return std::nullopt;
  const Member& member = found->second;
  if (!member.stored_plainly) {
    throw failure("its zip member ", in_quotes(name), " is compressed or encrypted, which ",
                  "torch.save never does; load it with torch and save it again");
  }
  // The padding that aligns the data is recorded in the local header alone.
  const std::string header = read(member.header_offset, kLocalHeaderBytes);
  ByteCursor cursor(header, "zip header");
  expect_signature(cursor, kLocalHeader);
  cursor.take(22);
  const int64_t name_length = cursor.get<uint16_t>();
  const int64_t begin =
      member.header_offset + kLocalHeaderBytes + name_length + cursor.get<uint16_t>();
  if (begin + member.size > extent_.size()) {
    throw damaged_zip(cat("member ", in_quotes(name), " runs past its end"));
  }
  const auto next = std::ranges::upper_bound(starts_, member.header_offset);
  if (next == starts_.end() || begin + member.size > *next) {
    throw damaged_zip(cat("member ", in_quotes(name), " overlaps what follows it"));
  }
  return Range{extent_.begin + begin, extent_.begin + begin + member.size};
}

}  // namespace tpload
