#include "python/conversions.h"

#include <ATen/dlpack.h>
#include <pybind11/stl.h>

#include "pipeline/option_table.h"

namespace tpload {
namespace {

constexpr const char* kUnusedCapsule = "dltensor";

Dims to_dims(const py::handle& values) {
  Dims dims;
  for (const py::handle value : values) dims.push_back(value.cast<int64_t>());
  return dims;
}

Slot::Region to_region(const py::handle& given) {
  Slot::Region region{to_dims(given.attr("whole_shape"))};
  for (const py::handle axis : given.attr("runs")) {
    std::vector<Range>& runs = region.runs.emplace_back();
    for (const py::handle run : axis)
      runs.push_back({run.attr("start").cast<int64_t>(), run.attr("stop").cast<int64_t>()});
  }
  return region;
}

Slot to_slot(const std::string& name, const py::handle& given) {
  const auto dtype_name = given.attr("dtype").cast<std::string>();
  const auto dtype = dtype_from_name(dtype_name);
  if (!dtype) throw refusal("no checkpoint holds the dtype ", dtype_name);
  Slot slot{name, *dtype, to_dims(given.attr("shape"))};
  if (const py::object storage = given.attr("storage"); !storage.is_none()) {
    slot.storage = {reinterpret_cast<std::byte*>(storage.attr("address").cast<std::uintptr_t>()),
                    to_dims(storage.attr("strides")), storage.attr("gpu").cast<int>()};
  }
  if (const py::object region = given.attr("region"); !region.is_none())
    slot.region = to_region(region);
  slot.tie = given.attr("tie").cast<std::optional<int>>();
  slot.keep_fp32 = given.attr("keep_fp32").cast<bool>();
  slot.keep_fp32_strict = given.attr("keep_fp32_strict").cast<bool>();
  return slot;
}

struct ExportedBytes {
  DLManagedTensor managed{};
  int64_t count = 0;
  std::any owner;
};

py::object to_memory(const OwnedTensor& tensor) {
  if (const auto* made = std::any_cast<SharedObject>(&tensor.allocation.owner)) return **made;
  const int64_t count = tensor.type.shape.product() * width(tensor.type.dtype);
  if (count == 0) return py::none();
  auto* exported = new ExportedBytes{{}, count, tensor.allocation.owner};
  exported->managed = {.dl_tensor = {.data = tensor.allocation.data,
                                     .device = {kDLCPU, 0},
                                     .ndim = 1,
                                     .dtype = {kDLUInt, 8, 1},
                                     .shape = &exported->count},
                       .manager_ctx = exported,
                       .deleter = [](DLManagedTensor* self) {
                         delete static_cast<ExportedBytes*>(self->manager_ctx);
                       }};
  // Whoever takes the memory renames the capsule.
  return py::capsule(&exported->managed, kUnusedCapsule, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kUnusedCapsule) == 0) return;
    auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kUnusedCapsule));
    managed->deleter(managed);
  });
}

}  // namespace

Options to_options(const Settings& settings) {
  Options options;
  for (const auto& setting : settings) {
    const auto spec = std::ranges::find(option_specs(), setting.first, &OptionSpec::name);
    if (spec == option_specs().end())
      throw refusal("there is no option ", in_quotes(setting.first));
    within(setting.first, [&] { spec->set(options, setting.second); });
  }
  validate(options);
  return options;
}

std::vector<Slot> to_slots(const py::handle& slots) {
  std::vector<Slot> converted;
  for (const py::handle slot : slots) {
    const auto name = slot.attr("name").cast<std::string>();
    converted.push_back(
        within([&] { return "tensor " + in_quotes(name); }, [&] { return to_slot(name, slot); }));
  }
  return converted;
}

Recipient to_recipient(const py::handle& recipient) {
  const SharedObject shared = share(py::reinterpret_borrow<py::object>(recipient));
  const auto ignores = [shared](const std::string& name) {
    return in_python([&] { return shared->attr("ignores")(name).cast<bool>(); });
  };
  const auto allocate = [shared](std::size_t slot, DType dtype, int gpu) {
    return reinterpret_cast<std::byte*>(in_python([&] {
      return shared->attr("allocate")(slot, info(dtype).name, gpu).cast<std::uintptr_t>();
    }));
  };
  return {to_slots(recipient.attr("slots")),
          recipient.attr("strict").cast<bool>(),
          recipient.attr("base_prefix").cast<std::string>(),
          ignores,
          allocate,
          shared};
}

py::tuple to_python(const OwnedTensor& tensor) {
  const std::vector<int64_t> shape(tensor.type.shape.begin(), tensor.type.shape.end());
  return py::make_tuple(tensor.names, info(tensor.type.dtype).name, shape, to_memory(tensor));
}

}  // namespace tpload
