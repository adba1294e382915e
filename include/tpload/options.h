#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tpload {

enum class DeviceKind : std::uint8_t { automatic, cuda, cpu };

/// Whether ranks pass each other weights, or each reads its own.
enum class Exchange : std::uint8_t { automatic, always, never };

enum class Io : std::uint8_t { automatic, cached, direct, buffered };

struct Progress {
  std::string phase;
  std::int64_t bytes_done = 0;  ///< Read by the whole job.
  std::int64_t bytes_total = 0;
};

/// Each member is the command's option of the same name; docs/options.md lists them.
/// Dtypes are named "fp32", "fp16" or "bf16", or as in torch.
struct Options {
  std::optional<int> tp;  ///< By default, the ranks that are left.
  std::optional<int> pp;  ///< By default 1, or the stages in `max_memory` or the device map.
  int dp = 1;
  bool expert_parallel = false;
  bool uneven = false;

  std::string dtype = "auto";
  std::vector<std::string> keep_fp32;
  std::vector<std::string> keep_stored;
  std::map<std::string, std::string> dtype_of;
  std::vector<std::string> promote_trainable;
  bool allow_overflow = false;

  std::string model;  ///< The path of an architecture file, or "none".
  std::string layout = "native";
  std::vector<std::string> overlays;  ///< Checkpoints applied on top, in order.
  std::vector<std::string> adapters;  ///< PEFT LoRA adapters, merged in order after those.

  /// "auto", "balanced", "balanced_low_0", "sequential", the path of a JSON map, or such a map's
  /// own text. If it is empty, layers are dealt evenly over the stages.
  std::string device_map;
  /// Bytes, under a stage's number, "cpu", or "*" for every stage that has none of its own.
  std::map<std::string, std::int64_t> max_memory;
  std::int64_t reserve = 0;           ///< Bytes left free in each stage.
  std::vector<std::string> no_split;  ///< Module classes; they replace the architecture's own.
  std::string offload_dir;

  DeviceKind device = DeviceKind::automatic;
  std::optional<int> gpu;  ///< By default the only visible one, else the local rank's.
  Exchange exchange = Exchange::automatic;
  std::int64_t staging = std::int64_t{256} << 20;  ///< Bytes.
  double timeout = 300;                            ///< Seconds without progress.
  Io io = Io::automatic;
  std::optional<int> threads;
  bool verify = false;
  std::string trace;  ///< Where rank 0 writes a timeline of all ranks, for Perfetto.

  /// The caller's `ncclComm_t`, over the same ranks in the same order, and its `cudaStream_t`.
  void* nccl_comm = nullptr;
  void* cuda_stream = nullptr;

  /// Called on the calling thread, a few times a second. If it throws, the load fails on all ranks.
  std::function<void(const Progress&)> on_progress;
};

}  // namespace tpload
