#include "api/weights.h"

#include <filesystem>

#include "core/text.h"
#include "verify/checked_load.h"

namespace tpload {
namespace {

int gpu_of(const Device& device) {
  const auto index = parse_integer(split_text(device.name(), ':').back());
  return device.is_host() ? -1 : static_cast<int>(index.value());
}

DeviceMap map_of_devices(Loader& loader) {
  DeviceMap map = loader.device_map();
  if (loader.source().job().size() > 1) return map;
  for (auto& [module, device] : map) {
    const int* stage = std::get_if<int>(&device);
    if (stage == nullptr) continue;
    const int gpu = loader.gpu_of(*stage);
    device = gpu < 0 ? MapDevice("cpu") : MapDevice(gpu);
  }
  return map;
}

/// The process may change its working folder before it saves.
Checkpoint with_absolute_paths(Checkpoint checkpoint) {
  std::error_code error;
  const std::filesystem::path here = std::filesystem::current_path(error);
  checkpoint.folder = here / checkpoint.folder;
  for (SourceFile& file : checkpoint.files) file.path = here / file.path;
  return checkpoint;
}

}  // namespace

Loaded load_weights(Loader& loader) {
  load_and_check(loader);
  Loaded loaded{.report = loader.report(), .device_map = map_of_devices(loader)};
  Origin origin{with_absolute_paths(loader.checkpoint()), loader.placement(),
                loader.source().job().rank(), loader.source().hardware().gpu};
  for (const HeldTensor& held : loader.held()) {
    const LogicalTensor& stored = loader.checkpoint().tensors[held.index];
    loaded.tensors.push_back({{stored.name}, held.type, held.allocation, gpu_of(*held.device)});
    for (const auto& tie : stored.ties) loaded.tensors.back().names.push_back(tie.name);
    origin.held.push_back(held.index);
  }
  loaded.origin = std::make_shared<const Origin>(std::move(origin));
  return loaded;
}

}  // namespace tpload
