#pragma once

#include <any>

namespace tpload {

/// Keeps memory alive for good, where a stuck device or a lost peer may still write to it.
void leak(std::any owner);

}  // namespace tpload
