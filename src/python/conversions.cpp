#include "python/conversions.h"

#include "pipeline/fitting/adapting.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

Dims to_dims(const nb::handle& values) {
  Dims dims;
  for (const nb::handle value : values) dims.push_back(nb::cast<int64_t>(value));
  return dims;
}

Slot::Region to_region(const nb::handle& given) {
  Slot::Region region{to_dims(given.attr("whole_shape"))};
  for (const nb::handle axis : given.attr("runs")) {
    std::vector<Range>& runs = region.runs.emplace_back();
    for (const nb::handle run : axis)
      runs.push_back({nb::cast<int64_t>(run.attr("start")), nb::cast<int64_t>(run.attr("stop"))});
  }
  return region;
}

Slot to_slot(const std::string& name, const nb::handle& given) {
  const auto dtype_name = nb::cast<std::string>(given.attr("dtype"));
  const auto dtype = dtype_from_name(dtype_name);
  if (!dtype) throw refusal("no checkpoint holds the dtype ", dtype_name);
  Slot slot{name, *dtype, to_dims(given.attr("shape"))};
  if (const nb::object storage = given.attr("storage"); !storage.is_none()) {
    slot.storage = {reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(storage.attr("address"))),
                    to_dims(storage.attr("strides")), nb::cast<int>(storage.attr("gpu"))};
  }
  if (const nb::object region = given.attr("region"); !region.is_none())
    slot.region = to_region(region);
  slot.tie = nb::cast<std::optional<int>>(given.attr("tie"));
  slot.keep_fp32 = nb::cast<bool>(given.attr("keep_fp32"));
  slot.keep_fp32_strict = nb::cast<bool>(given.attr("keep_fp32_strict"));
  slot.dtype_is_final = nb::cast<bool>(given.attr("dtype_is_final"));
  slot.destination = nb::cast<std::optional<int>>(given.attr("destination"));
  return slot;
}

Assembly to_assembly(const nb::handle& given) {
  Assembly assembly{nb::cast<std::string>(given.attr("name")), to_dims(given.attr("shape"))};
  for (const nb::handle each : given.attr("excerpts")) {
    const auto part = nb::cast<nb::tuple>(each);  // As `Excerpt` in _recording.py.
    assembly.excerpts.push_back({nb::cast<std::size_t>(part[0]),
                                 to_dims(part[1]),
                                 {to_dims(part[2]), to_dims(part[3])},
                                 to_dims(part[4]),
                                 to_dims(part[5])});
  }
  return assembly;
}

Adaptation call_adapt(const nb::handle& adapt, const Listing& stored) {
  nb::list tensors;
  for (std::size_t i = 0; i < stored.tensors.size(); ++i) {
    const LogicalTensor& tensor = stored.tensors[i];
    tensors.append(nb::make_tuple(tensor.name, stored.other_names[i], info(tensor.dtype).name,
                                  std::vector(tensor.shape.begin(), tensor.shape.end())));
  }
  const auto answer = nb::cast<nb::tuple>(adapt(tensors, stored.is_as_held));
  Adaptation adaptation{{}, to_slots(answer[1])};
  for (const nb::handle each : answer[0]) adaptation.assemblies.push_back(to_assembly(each));
  return adaptation;
}

nb::object to_memory(const OwnedTensor& tensor) {
  if (const auto* made = std::any_cast<SharedObject>(&tensor.allocation.owner)) return **made;
  const int64_t count = tensor.type.shape.product() * width(tensor.type.dtype);
  if (count == 0) return nb::none();
  const nb::capsule owner(new std::any(tensor.allocation.owner),
                          [](void* held) noexcept { delete static_cast<std::any*>(held); });
  return nb::cast(nb::ndarray<std::uint8_t, nb::device::cpu>(
      tensor.allocation.data, {static_cast<std::size_t>(count)}, owner));
}

}  // namespace

Options to_options(const Settings& settings) {
  Options options;
  for (const auto& setting : settings) {
    const auto spec = std::ranges::find(option_specs(), setting.first, &OptionSpec::name);
    if (spec == option_specs().end())
      throw refusal("there is no option ", in_quotes(setting.first));
    within(setting.first, [&] { spec->set(options, from_bytes(setting.second)); });
  }
  validate(options);
  return options;
}

std::vector<Slot> to_slots(const nb::handle& slots) {
  std::vector<Slot> converted;
  for (const nb::handle slot : slots) {
    const auto name = nb::cast<std::string>(slot.attr("name"));
    converted.push_back(
        within([&] { return "tensor " + in_quotes(name); }, [&] { return to_slot(name, slot); }));
  }
  return converted;
}

Recipient to_recipient(const nb::handle& recipient) {
  const SharedObject shared = share(nb::borrow(recipient));
  const auto ignores = [shared](const std::string& name) {
    return in_python([&] { return nb::cast<bool>(shared->attr("ignores")(name)); });
  };
  const auto allocate = [shared](std::size_t slot, DType dtype, int gpu) {
    return reinterpret_cast<std::byte*>(in_python([&] {
      return nb::cast<std::uintptr_t>(shared->attr("allocate")(slot, info(dtype).name, gpu));
    }));
  };
  std::function<Adaptation(const Listing&)> adapt;
  if (!recipient.attr("adapt").is_none()) {
    adapt = [shared](const Listing& stored) {
      return in_python([&] { return call_adapt(shared->attr("adapt"), stored); });
    };
  }
  return {to_slots(recipient.attr("slots")),
          nb::cast<bool>(recipient.attr("strict")),
          nb::cast<std::string>(recipient.attr("base_prefix")),
          ignores,
          allocate,
          adapt,
          nb::cast<bool>(recipient.attr("adapts_alone")),
          std::nullopt,
          shared};
}

nb::tuple to_python(const OwnedTensor& tensor) {
  const std::vector<int64_t> shape(tensor.type.shape.begin(), tensor.type.shape.end());
  return nb::make_tuple(tensor.names, info(tensor.type.dtype).name, shape, to_memory(tensor));
}

}  // namespace tpload
