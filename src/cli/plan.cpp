#include "cli/subcommand.h"
#include "core/errors.h"

namespace tpload {

Subcommand plan_subcommand() {
  return {.name = "plan",
          .takes = [](const OptionSpec&) { return false; },
          .run_alone = [](const Command&) { throw refusal("plan is not built yet"); }};
}

}  // namespace tpload
