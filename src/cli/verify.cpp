#include "cli/subcommand.h"
#include "core/errors.h"

namespace tpload {

Subcommand verify_subcommand() {
  return {.name = "verify",
          .takes = [](const OptionSpec&) { return false; },
          .run_alone = [](const Command&) { throw refusal("verify is not built yet"); }};
}

}  // namespace tpload
