#pragma once

#include "operations/transfer/transfer.h"
#include "pipeline/live/offer.h"

namespace tpload {

/// `model` is the option of that name.
Offer make_offer(const Party& party, const std::string& model);

}  // namespace tpload
