#include "cli/subcommand.h"
#include "core/errors.h"

namespace tpload {

Subcommand reshard_subcommand() {
  return {.name = "reshard",
          .takes = [](const OptionSpec&) { return false; },
          .run_alone = [](const Command&) { throw refusal("reshard is not built yet"); }};
}

}  // namespace tpload
