#include "save/torch_archive.h"

#include <map>

#include "core/text.h"
#include "save/crc32.h"

namespace tpload {
namespace {

/// Numbers of the given widths in bytes, little-endian.
std::string packed(std::initializer_list<std::pair<int, std::uint64_t>> numbers) {
  std::string bytes;
  for (const auto& [count, number] : numbers) {
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

// Pickle protocol 2, with only what `torch.load(weights_only=True)` accepts.

std::string pickled_text(const std::string& text) {
  return 'X' + packed({{4, text.size()}}) + text;
}

std::string pickled_count(int64_t count) {
  return count <= INT32_MAX ? 'J' + packed({{4, count}}) : '\x8a' + packed({{1, 8}, {8, count}});
}

std::string pickled_global(std::string_view module, std::string_view name) {
  return cat('c', module, '\n', name, '\n');
}

std::string pickled_tuple(const std::string& items) { return '(' + items + 't'; }

std::string pickled_dims(const Dims& dims) {
  std::string items;
  for (const int64_t value : dims) items += pickled_count(value);
  return pickled_tuple(items);
}

/// Empty for a dtype that torch saves in an untyped storage.
std::string_view storage_class_of(DType dtype) {
  static const std::map<DType, std::string_view> classes{{DType::boolean, "BoolStorage"},
                                                         {DType::uint8, "ByteStorage"},
                                                         {DType::int8, "CharStorage"},
                                                         {DType::int16, "ShortStorage"},
                                                         {DType::int32, "IntStorage"},
                                                         {DType::int64, "LongStorage"},
                                                         {DType::float16, "HalfStorage"},
                                                         {DType::bfloat16, "BFloat16Storage"},
                                                         {DType::float32, "FloatStorage"},
                                                         {DType::float64, "DoubleStorage"},
                                                         {DType::complex64, "ComplexFloatStorage"}};
  return classes.contains(dtype) ? classes.at(dtype) : "";
}

std::string pickled_item(const std::string& name, const View& view, std::size_t key) {
  const std::string_view storage_class = storage_class_of(view.dtype);
  const bool typed = !storage_class.empty();
  const std::string storage =
      pickled_tuple(pickled_text("storage") +
                    (typed ? pickled_global("torch", storage_class)
                           : pickled_global("torch.storage", "UntypedStorage")) +
                    pickled_text(cat(key)) + pickled_text("cpu") +
                    pickled_count(typed ? view.box.elements() : view.bytes()));
  const std::string no_gradient_or_hooks =
      '\x89' + pickled_global("collections", "OrderedDict") + ")R";
  const std::string arguments = storage + 'Q' + pickled_count(0) + pickled_dims(view.box.shape) +
                                pickled_dims(View::dense(view.box, DType::uint8).strides) +
                                no_gradient_or_hooks +
                                (typed ? "" : pickled_global("torch", info(view.dtype).name));
  return pickled_text(name) +
         pickled_global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3") +
         pickled_tuple(arguments) + "Rs";
}

std::string pickled_dict(const std::vector<FileTensor>& tensors,
                         const std::vector<Alias>& aliases) {
  std::string pickle = "\x80\x02}";
  for (std::size_t i = 0; i < tensors.size(); ++i)
    pickle += pickled_item(tensors[i].name, tensors[i].view, i);
  for (const auto& [name, tensor] : aliases)
    pickle += pickled_item(name, tensors[tensor].view, tensor);
  return pickle + '.';
}

// Every record is in zip64 form, so that small files take the same path as those over 4 GiB.

constexpr int kZip64Version = 45;
constexpr std::uint32_t kSeeZip64 = 0xffffffff;
constexpr int64_t kLocalFixedBytes = 30;
constexpr int64_t kLocalExtraBytes = 24;  ///< The zip64 field, and the head of the padding field.
constexpr int64_t kDataAlignment = 64;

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
}

TorchArchive::Record& TorchArchive::add_record(const std::string& name, int64_t size) {
  Record& record = records_.emplace_back();
  record.name = "archive/" + name;
  record.size = size;
  record.header_offset = end_;
  record.data_offset = round_up(
      end_ + kLocalFixedBytes + std::ssize(record.name) + kLocalExtraBytes, kDataAlignment);
  record.crc = crc32_of_zeros(size);
  end_ = record.data_offset + size;
  return record;
}

void TorchArchive::add_text(const std::string& name, std::string text) {
  Record& record = add_record(name, std::ssize(text));
  record.crc ^= crc32_term(reinterpret_cast<const std::byte*>(text.data()), record.size, 0);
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
      record.data_offset - record.header_offset - kLocalFixedBytes - std::ssize(record.name);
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
