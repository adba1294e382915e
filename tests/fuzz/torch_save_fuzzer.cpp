#include "formats/torch/torch_save.h"
#include "fuzzing.h"

namespace tpload {

/// Bytes lie on both sides, as around a record of torch.distributed.checkpoint.
void fuzz(std::string_view input) {
  const std::string margin(16, 'x');
  const Range extent{std::ssize(margin), std::ssize(margin) + std::ssize(input)};
  require_inside(read_torch_save(StringFile(margin + std::string(input) + margin), extent), extent);
}

}  // namespace tpload
