#include <cuda.h>

#include "hardware.h"

using tpload::stand_in::visible_cards;

CUresult cuInit(unsigned /*flags*/) {
  return visible_cards().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(visible_cards().size());
  return CUDA_SUCCESS;
}
