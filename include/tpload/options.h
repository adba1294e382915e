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

/// Each member is the command's option of the same name; docs/command-line.md has the details.
/// Dtypes are named "fp32", "fp16" or "bf16", or as in torch.
struct Options {
  std::optional<int> tp;  ///< By default, the ranks that are left.
  int dp = 1;
  bool uneven = false;

  std::string dtype = "auto";
  std::vector<std::string> keep_fp32;
  std::vector<std::string> keep_stored;
  std::map<std::string, std::string> dtype_of;
  std::vector<std::string> promote_trainable;
  bool allow_overflow = false;

  std::string model;  ///< The path of an architecture file, or "none".

  DeviceKind device = DeviceKind::automatic;
  std::optional<int> gpu;  ///< By default the only visible one, else the local rank's.
  Exchange exchange = Exchange::automatic;
  std::int64_t staging = std::int64_t{256} << 20;  ///< Bytes.
  double timeout = 300;                            ///< Seconds without progress.
  Io io = Io::automatic;
  std::optional<int> threads;

  /// Called on the calling thread, a few times a second. If it throws, the load fails on all ranks.
  std::function<void(const Progress&)> on_progress;
};

}  // namespace tpload
