#include "verify/checked_load.h"

#include "core/errors.h"

namespace tpload {

void load_and_check(Loader& loader) {
  if (loader.source().options().verify) throw refusal("--verify is not built yet");
  loader.load();
}

}  // namespace tpload
