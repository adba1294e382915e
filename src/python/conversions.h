#pragma once

#include "operations/load/load.h"
#include "python/calls.h"

// Between Python's objects and ours; python/tpload/_native.pyi gives their types. All need the GIL.

namespace tpload {

/// Options under their names on the command line, each with its value as text.
using Settings = std::vector<std::pair<std::string, nb::bytes>>;

Options to_options(const Settings& settings);
std::vector<Slot> to_slots(const nb::handle& slots);
Recipient to_recipient(const nb::handle& recipient);

/// Host memory leaves as a DLPack capsule, so that this module needs no LibTorch. A GPU's is the
/// tensor that Python made.
nb::tuple to_python(const OwnedTensor& tensor);

}  // namespace tpload
