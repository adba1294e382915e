#include "cli/followed_torch.h"

#include "core/environment.h"
#include "core/errors.h"
#include "core/text.h"
#include "device/cast.h"
#include "job/runtimes.h"

namespace tpload {
namespace {

using TorchRelease = std::pair<int64_t, int64_t>;

constexpr TorchRelease kFirstToRoundOnce{2, 16};

TorchRelease torch_release(const std::string& version) {
  const std::vector<std::string> parts = split_text(version, '.');
  if (parts.size() >= 2) {
    const auto major = parse_integer(parts[0]);
    const auto minor = parse_integer(parts[1]);
    if (major && minor) return {*major, *minor};
  }
  throw refusal("TPLOAD_TORCH_VERSION is ", in_quotes(version),
                "; set it to a version such as 2.11, or unset it");
}

}  // namespace

void follow_torch() {
  const std::string version = environment("TPLOAD_TORCH_VERSION").value_or(TPLOAD_BUILDS_TORCH);
  set_fp64_rounds_once(version.empty() || torch_release(version) >= kFirstToRoundOnce);
  if (const auto nccl = environment("TPLOAD_NCCL_LIBRARY")) choose_nccl(*nccl);
}

}  // namespace tpload
