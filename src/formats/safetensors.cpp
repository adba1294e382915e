#include "formats/safetensors.h"

#include <bit>
#include <cstring>
#include <unordered_set>

#include "core/byte_size.h"
#include "core/errors.h"
#include "core/json_text.h"
#include "core/simple_json.h"

namespace tpload {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr const char* kLabelKey = "tpload";

/// Turns the header into tensors as it is parsed: a tree of 100,000 entries would cost more than
/// reading their weights.
class HeaderReader final : public JsonEvents {
 public:
  HeaderReader(FileContents& contents, int64_t data_start)
      : contents_(contents), data_start_(data_start) {}

  bool start_object(std::size_t /*elements*/) override {
    if (depth_ > 1) other_value();
    return enter();
  }

  bool start_array(std::size_t /*elements*/) override {
    if (depth_ == 2 && (field_ == Field::shape || field_ == Field::offsets)) {
      (field_ == Field::shape ? shape_ : offsets_).emplace();
    } else {
      other_value();
    }
    return enter();
  }

  bool end_object() override {
    if (--depth_ == 1 && !in_metadata()) within_tensor([&] { finish_entry(); });
    return true;
  }

  bool end_array() override {
    --depth_;
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == 1) {
      name_ = text;
      field_ = Field::other;
      dtype_.clear();
      shape_ = offsets_ = std::nullopt;
    } else if (depth_ == 2 && in_metadata()) {
      at_label_ = text == kLabelKey;
    } else if (depth_ == 2) {
      field_ = field_named(text);
    }
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ == 2 && in_metadata() && at_label_) contents_.label = text.substr(0, kLongestName);
    if (depth_ != 2 || field_ != Field::dtype) return other_value();
    dtype_ = text;
    return true;
  }

  bool number_unsigned(std::uint64_t value) override {
    if (depth_ != 3 || field_ == Field::other || value >> 56U != 0) return other_value();
    Dims& dims = field_ == Field::shape ? *shape_ : *offsets_;
    within_tensor([&] { dims.push_back(static_cast<int64_t>(value)); });
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    throw damaged(cat("its header is not valid JSON at byte ", position));
  }

 private:
  enum class Field { dtype, shape, offsets, other };

  static Error damaged(const std::string& cause) {
    return failure(cause, "; the file is damaged, so copy or download it again");
  }

  static Field field_named(std::string_view key) {
    if (key == "dtype") return Field::dtype;
    if (key == "shape") return Field::shape;
    return key == "data_offsets" ? Field::offsets : Field::other;
  }

  bool in_metadata() const { return name_ == std::string_view("__metadata__"); }

  template <class Work>
  void within_tensor(const Work& work) const {
    within([&] { return "tensor " + in_quotes(name_); }, work);
  }

  bool enter() {
    ++depth_;
    return true;
  }

  bool scalar(const Json& /*value*/) override { return other_value(); }

  /// Anything goes in the metadata, and in fields that the format does not define.
  bool other_value() const {
    if (depth_ == 0) throw damaged("its header is not a JSON object");
    if (in_metadata() || (depth_ > 1 && field_ == Field::other)) return true;
    throw damaged(cat("tensor ", in_quotes(name_), " has a malformed dtype, shape or offset"));
  }

  void finish_entry() {
    if (dtype_.empty() || !shape_ || !offsets_ || offsets_->size() != 2) {
      throw damaged("its dtype, shape or two data_offsets are missing");
    }
    const std::optional<DType> dtype = dtype_from_safetensors(dtype_);
    if (!dtype) throw failure("torch has no dtype for ", in_quotes(dtype_), "; convert the tensor");
    Dims& shape = *shape_;
    if (*dtype == DType::float4_e2m1fn_x2) {
      if (shape.empty() || shape[shape.size() - 1] % 2 != 0) {
        throw damaged("its 4-bit rows do not fill whole bytes");
      }
      shape[shape.size() - 1] /= 2;
    }
    const int64_t needed = checked_bytes(shape, *dtype);
    const int64_t given = (*offsets_)[1] - (*offsets_)[0];
    if (needed != given) {
      throw damaged(cat("shape ", shape, " of ", *dtype, " needs ", needed,
                        " bytes, but its offsets span ", given));
    }
    contents_.add(name_, View::dense(Box::whole(shape), *dtype, data_start_ + (*offsets_)[0]));
  }

  FileContents& contents_;
  int64_t data_start_;
  int depth_ = 0;
  bool at_label_ = false;
  Field field_ = Field::other;
  std::string name_;
  std::string dtype_;
  std::optional<Dims> shape_;
  std::optional<Dims> offsets_;
};

/// The data must fill the file: anything else means that offsets or bytes were lost.
void check_data_layout(std::vector<FileTensor>& tensors, int64_t data_start, int64_t file_size) {
  const auto earlier = [](const FileTensor& a, const FileTensor& b) {
    return a.view.offset != b.view.offset ? a.view.offset < b.view.offset
                                          : a.view.bytes() < b.view.bytes();
  };
  if (!std::is_sorted(tensors.begin(), tensors.end(), earlier)) {
    std::stable_sort(tensors.begin(), tensors.end(), earlier);
  }
  std::unordered_set<std::string_view> names(tensors.size());
  int64_t end = data_start;
  for (const auto& [name, view] : tensors) {
    if (!names.insert(name).second) {
      throw failure("tensor ", in_quotes(name), " is listed twice; save the file again");
    }
    if (view.offset != end) {
      throw failure("tensor ", in_quotes(name),
                    view.offset < end ? " overlaps" : " leaves a gap after",
                    " the data before it; the file is damaged, so copy or download it again");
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

FileContents read_safetensors(const File& file) {
  std::uint64_t length = 0;
  std::memcpy(&length, file.read({0, kLengthBytes}).data(), sizeof length);
  if (length > kLongestJson) {
    throw failure("claims a header of ", length, " bytes, over tpload's limit of ",
                  format_byte_size(kLongestJson),
                  "; it is damaged or no safetensors file, so copy or download it again");
  }
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  FileContents contents{"safetensors"};
  const std::string header = file.read({kLengthBytes, data_start});
  HeaderReader reader(contents, data_start);
  if (!read_simple_json(header, reader)) {
    check_json_limits(header, kMostJsonValues);
    SortedJson::sax_parse(std::string_view(header), &reader);
  }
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
