#include <unordered_map>

#include "core/errors.h"
#include "device/host_device.h"
#include "job/runtimes.h"
#include "operations/save/save.h"
#include "pipeline/agreement.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

std::unique_ptr<Device> open_gpu(int gpu, GpuAllocator* allocator, void* stream) {
  const GpuSupport support = find_gpu_support();
  if (support.runtime == nullptr) throw refusal("a tensor is on a GPU, and ", support.why_not);
  return support.runtime->open(gpu, allocator, stream);
}

void require_same_ranks(const Job& job, const Origin& origin) {
  const int loaded_on = origin.placement.mesh.size();
  if (origin.rank == job.rank() && loaded_on == job.size()) return;
  throw refusal("these weights are those of rank ", origin.rank, " of ", loaded_on,
                ", and this is rank ", job.rank(), " of ", job.size(),
                "; save on the ranks that loaded them");
}

using SlotsByName = std::unordered_map<std::string, const Slot*>;

/// Takes a tensor and its ties out of `left`.
const Slot& take_saved(SlotsByName& left, const LogicalTensor& tensor, const View& loaded) {
  const auto found = left.extract(tensor.name);
  if (found.empty()) throw refusal("tensor ", in_quotes(tensor.name), " is gone; put it back");
  const Slot& slot = *found.mapped();
  if (slot.shape != loaded.box.shape || slot.dtype != loaded.dtype) {
    throw refusal("tensor ", in_quotes(slot.name), " was loaded as ", loaded.dtype, ' ',
                  loaded.box.shape, ", and is now ", slot.dtype, ' ', slot.shape,
                  "; only values may change");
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

std::vector<std::string> save_weights(Job& job, const Origin& origin,
                                      const std::vector<Slot>& tensors, const std::string& path,
                                      const Options& options, bool force, const Caller& caller) {
  require_same_call(job, "save");
  validate(options);
  require_same_ranks(job, origin);
  SlotsByName left;
  for (const Slot& slot : tensors) left.emplace(slot.name, &slot);
  WorkerPool pool(1);
  std::map<int, std::unique_ptr<Device>> devices;
  std::vector<HeldTensor> held;
  for (const std::size_t index : origin.held) {
    const View view = origin.placement.view(job.rank(), index);
    const Slot::Storage& storage =
        take_saved(left, origin.checkpoint.tensors[index], view).storage.value();
    const int gpu = storage.gpu;
    void* stream = gpu == origin.gpu ? options.cuda_stream : nullptr;
    std::unique_ptr<Device>& device = devices[gpu];
    if (!device)
      device = gpu < 0 ? make_host_device(pool) : open_gpu(gpu, caller.allocator, stream);
    held.push_back({index, {storage.data, view}, {}, gpu, device.get()});
  }
  if (!left.empty()) {
    throw refusal("tensor ", in_quotes(left.begin()->first),
                  " is none of those that were loaded, so it cannot be saved; remove it");
  }
  OutputFolder folder(job, path, force);
  return save_ranks(job, origin.checkpoint, origin.placement, held, origin.checked, options.staging,
                    folder);
}

}  // namespace tpload
