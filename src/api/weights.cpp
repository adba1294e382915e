#include "api/weights.h"

#include <unordered_map>

#include "core/errors.h"
#include "device/host_device.h"
#include "job/runtimes.h"
#include "load/option_table.h"
#include "save/save.h"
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

/// The devices that tensors lie on, each opened once.
class OpenDevices {
 public:
  explicit OpenDevices(void* stream) : stream_(stream) {}

  Device& of(int gpu) {
    std::unique_ptr<Device>& device = devices_[gpu];
    if (device) return *device;
    if (gpu < 0) return *(device = make_host_device(pool_));
    const GpuSupport support = find_gpu_support();
    if (support.runtime == nullptr) throw refusal("a tensor is on a GPU, and ", support.why_not);
    device = support.runtime->open(gpu, stream_);
    device->prepare({});  // The caller's kernels may still be writing.
    return *device;
  }

 private:
  void* stream_;
  WorkerPool pool_{1};
  std::map<int, std::unique_ptr<Device>> devices_;
};

void require_same_ranks(const Job& job, const Origin& origin) {
  const int loaded_on = origin.placement.mesh.size();
  if (origin.rank == job.rank() && loaded_on == job.size()) return;
  throw refusal("these weights are those of rank ", origin.rank, " of ", loaded_on,
                ", and this is rank ", job.rank(), " of ", job.size(),
                "; save on the ranks that loaded them");
}

using SlotsByName = std::unordered_map<std::string, const Slot*>;

/// Takes a tensor and its ties out of `left`.
const Slot& take_saved(SlotsByName& left, const LogicalTensor& tensor, const TensorType& type) {
  const auto found = left.extract(tensor.name);
  if (found.empty()) throw refusal("tensor ", in_quotes(tensor.name), " is gone; put it back");
  const Slot& slot = *found.mapped();
  if (slot.shape != type.shape || slot.dtype != type.dtype) {
    throw refusal("tensor ", in_quotes(slot.name), " was loaded as ", type.dtype, ' ', type.shape,
                  ", and is now ", slot.dtype, ' ', slot.shape, "; only values may change");
  }
  if (!slot.memory().view.is_dense())
    throw refusal("tensor ", in_quotes(slot.name), " must be contiguous");
  for (const auto& tie : tensor.ties) {
    const auto member = left.extract(tie.name);
    if (member.empty() || member.mapped()->storage == slot.storage) continue;
    throw refusal(in_quotes(tie.name), " is saved only as ", in_quotes(slot.name),
                  ", and is no longer the same tensor; tie them again");
  }
  return slot;
}

}  // namespace

Loaded load_weights(Loader& loader) {
  load_and_check(loader);
  Loaded loaded{.report = loader.report(), .device_map = map_of_devices(loader)};
  Origin origin{loader.checkpoint(), loader.placement(), loader.source().job().rank()};
  for (const HeldTensor& held : loader.held()) {
    const LogicalTensor& stored = loader.checkpoint().tensors[held.index];
    loaded.tensors.push_back({{stored.name}, held.type, held.allocation, gpu_of(*held.device)});
    for (const auto& tie : stored.ties) loaded.tensors.back().names.push_back(tie.name);
    origin.held.push_back(held.index);
  }
  loaded.origin = std::make_shared<const Origin>(std::move(origin));
  return loaded;
}

void save_weights(Job& job, const Origin& origin, const std::vector<Slot>& tensors,
                  const std::string& path, const Options& options, bool force) {
  validate(options);
  require_same_ranks(job, origin);
  if (job.broadcast(path) != path) throw refusal("the folder differs from rank 0's; pass the same");
  SlotsByName left;
  for (const Slot& slot : tensors) left.emplace(slot.name, &slot);
  OpenDevices devices(options.cuda_stream);
  std::vector<HeldTensor> held;
  for (const std::size_t index : origin.held) {
    const TensorType type{origin.placement.tensors[index].dtype,
                          origin.placement.shape(job.rank(), index)};
    const Slot::Storage& storage =
        take_saved(left, origin.checkpoint.tensors[index], type).storage.value();
    held.push_back({index, type, {storage.data}, &devices.of(storage.gpu)});
  }
  if (!left.empty()) {
    throw refusal("tensor ", in_quotes(left.begin()->first),
                  " is none of those that were loaded, so it cannot be saved; remove it");
  }
  OutputFolder folder(job, path, force);
  save_ranks(job, origin.checkpoint, origin.placement, held, options, folder);
}

}  // namespace tpload
