#include "pipeline/settings.h"

namespace tpload {

OpenSettings open_settings(const Options& options) {
  return {options.model, options.layout, options.overlays, options.adapters};
}

DeviceSettings device_settings(const Options& options) {
  return {options.device, options.gpu, asks_for_map(options) || options.pp > 1};
}

MoveSettings move_settings(const Options& options) {
  return {
      options.exchange,       options.io,        options.staging,     options.threads,
      options.allow_overflow, options.nccl_comm, options.cuda_stream, !options.adapters.empty()};
}

PlaceRequest place_request(Storage& storage, const Options& options) {
  MapRequest map =
      read_map_request(storage, options.device_map, options.max_memory, options.reserve);
  map.no_split = options.no_split;
  map.offload_dir = options.offload_dir;
  return {{options.tp, options.pp, options.dp},
          {options.expert_parallel, options.uneven},
          {options.dtype, options.keep_fp32, options.keep_stored, options.dtype_of,
           options.promote_trainable},
          std::move(map)};
}

Options host_only(Options options) {
  if (options.device == DeviceKind::cuda) find_equipment(device_settings(options), 0);
  options.device = DeviceKind::cpu;
  options.gpu.reset();
  return options;
}

}  // namespace tpload
