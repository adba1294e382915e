#include "formats/torch/state_dict.h"

#include <unordered_set>

namespace tpload {
namespace {

constexpr std::array<std::string_view, 14> kTrainingKeys{"optim",
                                                         "optimizer",
                                                         "optimizers",
                                                         "optim_state",
                                                         "optim_state_dict",
                                                         "optimizer_state",
                                                         "optimizer_states",
                                                         "optimizer_state_dict",
                                                         "chained",
                                                         "scheduler",
                                                         "lr_scheduler",
                                                         "dataloader",
                                                         "rng_state",
                                                         "train_state"};

constexpr std::size_t kMostEntries = 2 * kMostTensorsInFile;
constexpr int64_t kMostNameBytes = 32 * kMiB;

struct StorageClass {
  std::string_view name;
  std::optional<DType> dtype;
  int64_t width;
};

constexpr std::array<StorageClass, 13> kStorageClasses{{
    {"BFloat16Storage", DType::bfloat16, 2},
    {"HalfStorage", DType::float16, 2},
    {"FloatStorage", DType::float32, 4},
    {"DoubleStorage", DType::float64, 8},
    {"LongStorage", DType::int64, 8},
    {"IntStorage", DType::int32, 4},
    {"ShortStorage", DType::int16, 2},
    {"CharStorage", DType::int8, 1},
    {"ByteStorage", DType::uint8, 1},
    {"UntypedStorage", DType::uint8, 1},  // After the typed one, which a writer takes.
    {"BoolStorage", DType::boolean, 1},
    {"ComplexFloatStorage", DType::complex64, 8},
    {"ComplexDoubleStorage", std::nullopt, 16},
}};

/// A call that would rebuild a tensor.
struct Rebuild {
  std::string_view function;
  const PyValue* arguments;
};

/// Looks through the wrappers of parameters and of tensor subclasses.
std::optional<Rebuild> find_rebuild(const PyValue& value) {
  Rebuild call{value.callee(), value.arguments};
  for (int depth = 0; depth < kDeepestDict; ++depth) {
    if (call.function.starts_with("torch._utils._rebuild_parameter")) {
      const PyValue& data = call.arguments->item(0);
      call = {data.callee(), data.arguments};
    } else if (call.function.starts_with("torch._tensor._rebuild_from_type")) {
      call = {call.arguments->item(0).text, &call.arguments->item(2)};
    } else {
      break;
    }
  }
  if (!call.function.starts_with("torch.") ||
      call.function.find("._rebuild_") == std::string::npos) {
    return std::nullopt;
  }
  return call;
}

View rebuild_view(const Rebuild& call, const StorageFinder& find_storage) {
  constexpr std::string_view kPlain = "torch._utils._rebuild_tensor";
  if (!call.function.starts_with(kPlain)) {
    throw failure("is no plain tensor: it needs ", in_quotes(call.function),
                  "; save it as a dense, unwrapped tensor");
  }
  const PyValue& arguments = *call.arguments;
  const std::optional<StorageId> id = storage_id(arguments.item(0));
  if (!id)
    throw failure("has a kind of storage that tpload does not read; save it as a plain tensor");
  const bool names_dtype = call.function.ends_with("_v3");
  const auto dtype = names_dtype ? dtype_from_name(arguments.item(6).text) : id->dtype;
  if (!dtype) throw failure("has a dtype that tpload does not load; convert it with torch");
  const std::size_t flags = names_dtype ? 7 : 6;
  if (arguments.items.size() > flags && !arguments.item(flags).items.empty()) {
    throw failure("is a lazily negated or conjugated view; save a clone of it");
  }

  const Range storage = find_storage(id->key);
  View view{Box::whole(arguments.item(2).dims()), 0, arguments.item(3).dims(), *dtype};
  if (view.strides.size() != view.box.ndim())
    throw failure("has a bad stride; the file is damaged");
  if (checked_bytes(view.box.shape, *dtype) == 0)
    return View::dense(view.box, *dtype, storage.begin);
  const int64_t start = checked_multiply(arguments.item(1).count(), width(*dtype));
  int64_t end = start + width(*dtype);
  for (int axis = 0; axis < view.box.ndim(); ++axis) {
    view.strides[axis] = checked_multiply(view.strides[axis], width(*dtype));
    end = checked_add(end, checked_multiply(view.box.shape[axis] - 1, view.strides[axis]));
  }
  if (end > std::min(storage.size(), id->bytes)) {
    throw failure("needs ", end, " bytes of a storage that has ",
                  std::min(storage.size(), id->bytes),
                  "; the file is damaged, so copy or download it again");
  }
  if (view.bytes() - (end - start) > kMostExpansion) {
    throw over_limit("1 GiB", "for what expand() adds to a tensor", "save a clone of it");
  }
  view.offset = storage.begin + start;
  return view;
}

class StateDictReader {
 public:
  explicit StateDictReader(const StorageFinder& find_storage) : find_storage_(find_storage) {}

  FileContents read(const PyValue& saved) {
    if (find_rebuild(saved)) {
      visit("tensor", saved, 0);
    } else if (saved.is_mapping()) {
      visit_members("", model_within(saved), 0);
    } else {
      throw failure("holds ", saved.callee().empty() ? "no dict" : in_quotes(saved.callee()),
                    " where a state dict belongs; save model.state_dict() instead");
    }
    return std::move(contents_);
  }

 private:
  const PyValue& model_within(const PyValue& saved) {
    const PyValue* model = &saved;
    for (int depth = 0; depth < kDeepestDict; ++depth) {
      const PyValue* inner = nullptr;
      for (const std::string_view key : kModelKeys) {
        const PyValue* found = model->find(key);
        if (inner == nullptr && found != nullptr && found->is_mapping()) inner = found;
      }
      if (inner == nullptr) break;
      model->each_member([&](const PyValue& key, const PyValue& value) {
        if (&value != inner) list_skipped(contents_.skipped, key_text(key));
      });
      model = inner;
    }
    return *model;
  }

  static std::string key_text(const PyValue& key) {
    return key.kind == PyValue::Kind::text ? std::string(key.text) : std::to_string(key.number);
  }

  void visit_members(const std::string& prefix, const PyValue& mapping, int depth) {
    if (depth == kDeepestDict) throw over_limit(kDeepestDict, "nested dicts");
    mapping.each_member([&](const PyValue& key, const PyValue& value) {
      visit(prefix + key_text(key), value, depth);
    });
  }

  void visit(const std::string& name, const PyValue& value, int depth) {
    // Shared dicts can make a small pickle stand for endless entries.
    if (++entries_ > kMostEntries) throw over_limit(kMostEntries, "entries in a state dict");
    name_bytes_ += std::ssize(name);
    if (name_bytes_ > kMostNameBytes) throw over_limit(kMostNameBytes / kMiB, "MiB of names");
    const bool is_weight = !is_training_state(name);
    if (const auto call = is_weight ? find_rebuild(value) : std::nullopt) {
      if (!names_.insert(name).second) throw failure("tensor ", in_quotes(name), " is there twice");
      contents_.add(name, within([&] { return "tensor " + in_quotes(name); },
                                 [&] { return rebuild_view(*call, find_storage_); }));
    } else if (is_weight && value.is_mapping()) {
      visit_members(name + '.', value, depth + 1);
    } else {
      list_skipped(contents_.skipped, name);
    }
  }

  const StorageFinder& find_storage_;
  FileContents contents_{"torch"};
  std::unordered_set<std::string> names_;
  std::size_t entries_ = 0;
  int64_t name_bytes_ = 0;
};

}  // namespace

void list_skipped(std::vector<std::string>& skipped, std::string_view name) {
  if (skipped.size() < kMostSkippedListed) skipped.emplace_back(name.substr(0, kLongestName));
}

bool is_training_state(std::string_view name) {
  std::string_view key = name.substr(0, name.find('.'));
  key = key.substr(0, key.find_last_not_of("_0123456789") + 1);  // As in "optimizer_1".
  return std::ranges::count(kTrainingKeys, key) > 0 ||
         name.find("_extra_state") != std::string_view::npos;
}

std::optional<StorageId> storage_id(const PyValue& value) {
  if (value.kind != PyValue::Kind::persistent || value.argument(0).text != "storage") {
    return std::nullopt;
  }
  // Very old files have a sixth field, for a storage that is a view of another.
  if (value.arguments->items.size() > 5 && value.argument(5).kind != PyValue::Kind::none) {
    return std::nullopt;
  }
  std::string_view type = value.argument(1).text;
  type.remove_prefix(type.rfind('.') + 1);
  for (const StorageClass& known : kStorageClasses) {
    if (type != known.name) continue;
    return StorageId{value.argument(2).string(), known.dtype,
                     checked_multiply(value.argument(4).count(), known.width)};
  }
  return std::nullopt;
}

std::string_view storage_class_of(DType dtype) {
  const auto* known =
      std::ranges::find(kStorageClasses, std::optional(dtype), &StorageClass::dtype);
  return known == kStorageClasses.end() ? "" : known->name;
}

FileContents read_state_dict(const PyValue& saved, const StorageFinder& find_storage) {
  return StateDictReader(find_storage).read(saved);
}

}  // namespace tpload
