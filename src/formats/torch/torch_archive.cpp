#include "formats/torch/torch_archive.h"

#include <zlib.h>

#include "formats/read_back.h"
#include "formats/torch/zip.h"

namespace tpload {
namespace {

// Every record is in zip64 form, so that small files take the same path as those over 4 GiB.

constexpr int kZip64Version = 45;
constexpr int64_t kLocalExtraBytes = 24;  ///< The zip64 field, and the head of the padding field.
constexpr int64_t kDataAlignment = 64;

// A CRC-32 of data that arrives in any order is `crc32_of_zeros` of the whole length, XORed with
// the term of each part.

/// zlib inverts the remainder on the way in and out, so starting from this starts from zero.
constexpr std::uint32_t kAllOnes = 0xffffffff;

std::uint32_t followed_by_zeros(std::uint32_t remainder, int64_t bytes) {
  return crc32_combine(remainder, 0, bytes);
}

std::uint32_t crc32_of_zeros(int64_t bytes) { return ~followed_by_zeros(kAllOnes, bytes); }

std::uint32_t crc32_term(const void* data, int64_t bytes, int64_t bytes_after) {
  if (bytes == 0) return 0;  // To zlib, a null `data` asks for the initial value.
  const std::uint32_t inverted = crc32_z(kAllOnes, static_cast<const Bytef*>(data), bytes);
  return followed_by_zeros(~inverted, bytes_after);
}

std::string end_records(std::size_t records, int64_t directory_offset, int64_t directory_bytes) {
  return "PK\6\6" +
         packed({{8, 44},
                 {2, kZip64Version},
                 {2, kZip64Version},
                 {8, 0},
                 {8, records},
                 {8, records},
                 {8, directory_bytes},
                 {8, directory_offset}}) +
         "PK\6\7" + packed({{4, 0}, {8, directory_offset + directory_bytes}, {4, 1}}) + "PK\5\6" +
         packed({{4, 0}, {2, 0xffff}, {2, 0xffff}, {4, kSeeZip64}, {4, kSeeZip64}, {2, 0}});
}

}  // namespace

TorchArchive::TorchArchive(std::vector<FileTensor>& tensors, const std::vector<Alias>& aliases) {
  add_text("data.pkl", pickled_dict(tensors, aliases));
  add_text("byteorder", "little");
  first_tensor_ = records_.size();
  for (std::size_t i = 0; i < tensors.size(); ++i)
    tensors[i].view.offset = add_record(cat("data/", i), tensors[i].view.bytes()).data_offset;
  add_text("version", "3\n");
  read_back_pickle(records_.front().text, [&](std::string_view key) {
    return tensors[parse_integer(key).value()].view.byte_range();
  });
}

TorchArchive::Record& TorchArchive::add_record(const std::string& name, int64_t size) {
  Record& record = records_.emplace_back();
  record.name = "archive/" + name;
  record.size = size;
  record.header_offset = end_;
  record.data_offset = round_up(
      end_ + kLocalHeaderBytes + std::ssize(record.name) + kLocalExtraBytes, kDataAlignment);
  record.crc = crc32_of_zeros(size);
  end_ = record.data_offset + size;
  return record;
}

void TorchArchive::add_text(const std::string& name, std::string text) {
  Record& record = add_record(name, std::ssize(text));
  record.crc ^= crc32_term(text.data(), record.size, 0);
  record.text = std::move(text);
}

void TorchArchive::note_data(std::size_t tensor, int64_t file_offset, const std::byte* data,
                             int64_t bytes) {
  Record& record = records_[first_tensor_ + tensor];
  record.crc ^= crc32_term(data, bytes, record.data_offset + record.size - file_offset - bytes);
}

/// From the version needed to the length of the name: no flags, no compression, 1 January 1980.
std::string TorchArchive::shared_header_fields(const Record& record) {
  return packed({{2, kZip64Version},
                 {6, 0},
                 {2, 0x21},
                 {4, record.crc.load()},
                 {4, kSeeZip64},
                 {4, kSeeZip64},
                 {2, record.name.size()}});
}

std::string TorchArchive::local_header(const Record& record) {
  const int64_t extra =
      record.data_offset - record.header_offset - kLocalHeaderBytes - std::ssize(record.name);
  const int64_t padding = extra - kLocalExtraBytes;
  return "PK\3\4" + shared_header_fields(record) + packed({{2, extra}}) + record.name +
         packed({{2, 1}, {2, 16}, {8, record.size}, {8, record.size}}) + "FB" +
         packed({{2, padding}}) + std::string(padding, 'Z');
}

std::string TorchArchive::central_header(const Record& record) {
  return "PK\1\2" + packed({{2, kZip64Version}}) + shared_header_fields(record) +
         packed({{2, 28}, {6, 0}, {4, 0}, {4, kSeeZip64}}) + record.name +
         packed({{2, 1}, {2, 24}, {8, record.size}, {8, record.size}, {8, record.header_offset}});
}

void TorchArchive::write_frame(OutputFile& file) const {
  std::string directory;
  for (const Record& record : records_) {
    file.write(record.header_offset, local_header(record) + record.text);
    directory += central_header(record);
  }
  file.write(end_, directory + end_records(records_.size(), end_, std::ssize(directory)));
}

}  // namespace tpload
