#include "formats/safetensors/safetensors.h"

#include <bit>
#include <cstring>
#include <memory_resource>
#include <unordered_set>

#include "core/bulk_json.h"
#include "core/byte_size.h"
#include "core/json.h"
#include "core/json_text.h"

namespace tpload {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr std::size_t kBytesOfShortEntry = 64;
constexpr const char* kLabelKey = "tpload";
constexpr const char* kOriginsKey = "DCP_SHARDING_INFO";
constexpr const char* kFetchAgain = "the file is damaged, so copy or download it again";

template <class... Parts>
Error damaged_header(const Parts&... cause) {
  return failure(cause..., "; ", kFetchAgain);
}

Error malformed_entry() { return damaged_header("its dtype, shape or offsets are malformed"); }

Dims read_dims(BulkValue list) {
  if (list.type() != BulkType::array) throw malformed_entry();
  Dims dims;
  for (BulkValue item : list.get_array()) {
    std::uint64_t number = 0;
    if (item.get(number) != simdjson::SUCCESS || number >> 56U != 0) throw malformed_entry();
    dims.push_back(static_cast<int64_t>(number));
  }
  return dims;
}

/// Anything goes in fields that the format does not define.
View read_entry(BulkValue entry, int64_t data_start) {
  if (entry.type() != BulkType::object) throw malformed_entry();
  std::string_view dtype_name;
  std::optional<Dims> shape;
  Dims offsets;
  for_each_member(entry, [&](std::string_view key, BulkValue value) {
    if (key == "dtype") {
      if (value.type() != BulkType::string) throw malformed_entry();
      dtype_name = value.get_string();
    } else if (key == "shape") {
      shape = read_dims(value);
    } else if (key == "data_offsets") {
      offsets = read_dims(value);
    } else {
      skip_value(value);
    }
  });
  if (dtype_name.empty() || !shape || offsets.size() != 2) {
    throw damaged_header("its dtype, shape or two data_offsets are missing");
  }
  const std::optional<DType> dtype = dtype_from_safetensors(dtype_name);
  if (!dtype)
    throw failure("torch has no dtype for ", in_quotes(dtype_name), "; convert the tensor");
  if (*dtype == DType::float4_e2m1fn_x2) {
    if (shape->empty() || (*shape)[shape->size() - 1] % 2 != 0) {
      throw damaged_header("its 4-bit rows do not fill whole bytes");
    }
    (*shape)[shape->size() - 1] /= 2;
  }
  const int64_t needed = checked_bytes(*shape, *dtype);
  if (needed != offsets[1] - offsets[0]) {
    throw damaged_header("shape ", *shape, " of ", *dtype, " needs ", needed,
                         " bytes, but its offsets span ", offsets[1] - offsets[0]);
  }
  return View::dense(Box::whole(*shape), *dtype, data_start + offsets[0]);
}

std::vector<SliceOrigin> read_origins(std::string_view text) {
  const SortedJson json = parse_json(text);
  std::vector<SliceOrigin> origins;
  for (const auto& [name, slice] : JsonField(json).members())
    origins.push_back({name, slice.at("saved_offsets").dims()});
  return origins;
}

/// Anything else goes in the metadata.
void read_metadata(BulkValue metadata, FileContents& contents) {
  if (metadata.type() != BulkType::object) return skip_value(metadata);
  for_each_member(metadata, [&](std::string_view key, BulkValue value) {
    if ((key != kLabelKey && key != kOriginsKey) || value.type() != BulkType::string)
      return skip_value(value);
    const std::string_view text = value.get_string();
    if (key == kLabelKey) {
      contents.label = text.substr(0, kLongestName);
    } else {
      contents.origins = within(kOriginsKey, [&] { return read_origins(text); });
    }
  });
}

/// The data must fill the file: anything else means that offsets or bytes were lost.
void check_data_layout(std::vector<FileTensor>& tensors, int64_t data_start, int64_t file_size) {
  const auto place = [](const FileTensor& each) {
    return std::pair(each.view.offset, each.view.bytes());
  };
  if (!std::ranges::is_sorted(tensors, {}, place)) std::ranges::stable_sort(tensors, {}, place);
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_set<std::string_view> names(tensors.size(), &arena);
  int64_t end = data_start;
  for (const auto& [name, view] : tensors) {
    if (!names.insert(name).second) {
      throw failure("tensor ", in_quotes(name), " is listed twice; save the file again");
    }
    if (view.offset != end) {
      throw damaged_header("tensor ", in_quotes(name),
                           view.offset < end ? " overlaps" : " leaves a gap after",
                           " the data before it");
    }
    end += view.bytes();
  }
  if (end != file_size) {
    throw failure(end > file_size ? "is cut short" : "is too long", ": its header needs ", end,
                  " bytes, and it has ", file_size, "; copy or download it again");
  }
}

}  // namespace

bool looks_like_safetensors(std::string_view start) {
  const std::size_t brace = start.find_first_not_of(" \t\r\n", kLengthBytes);
  return brace != std::string_view::npos && start[brace] == '{' && start[kLengthBytes - 1] == '\0';
}

FileContents read_safetensors(const File& file, int64_t start) {
  const int64_t header_start = start + kLengthBytes;
  std::uint64_t length = 0;
  std::memcpy(&length, file.read({start, header_start}).data(), sizeof length);
  if (length > kLongestJson) {
    throw failure("claims a header of ", length, " bytes, over tpload's limit of ",
                  format_byte_size(kLongestJson),
                  "; it is damaged or no safetensors file, so copy or download it again");
  }
  const int64_t data_start = header_start + static_cast<int64_t>(length);
  FileContents contents{"safetensors"};
  std::string header = file.read({header_start, data_start});
  check_json_limits(header, kMostJsonValues);
  contents.tensors.reserve(std::min(header.size() / kBytesOfShortEntry, kMostTensorsInFile));
  read_bulk_json(std::move(header), kFetchAgain, [&](std::string_view name, BulkValue value) {
    if (name == "__metadata__") return read_metadata(value, contents);
    const auto tensor = [&] { return "tensor " + in_quotes(name); };
    within(tensor, [&] { contents.add(std::string(name), read_entry(value, data_start)); });
  });
  check_data_layout(contents.tensors, data_start, file.size());
  return contents;
}

std::string lay_out_safetensors(std::vector<FileTensor>& tensors, std::string_view label) {
  // Wider dtypes go first, which aligns every tensor without gaps.
  std::vector<FileTensor*> order;
  order.reserve(tensors.size());
  for (FileTensor& tensor : tensors) order.push_back(&tensor);
  std::stable_sort(order.begin(), order.end(), [](const FileTensor* a, const FileTensor* b) {
    return width(a->view.dtype) > width(b->view.dtype);
  });
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  if (!label.empty()) header["__metadata__"][kLabelKey] = label;
  int64_t end = 0;
  for (FileTensor* tensor : order) {
    View& view = tensor->view;
    view = View::dense(view.box, view.dtype, end);
    end += view.bytes();
    Dims shape = view.box.shape;
    if (view.dtype == DType::float4_e2m1fn_x2 && !shape.empty()) shape[shape.size() - 1] *= 2;
    append_member(header, tensor->name,
                  {{"dtype", info(view.dtype).safetensors_name},
                   {"shape", to_json(shape)},
                   {"data_offsets", {view.offset, end}}});
  }
  std::string text = dump_json(header, -1);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (FileTensor& tensor : tensors) tensor.view.offset += std::ssize(text);
  return text;
}

}  // namespace tpload
