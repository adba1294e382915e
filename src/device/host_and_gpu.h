#pragma once

// Marks a function that the GPU's kernel and the host both run.
#ifdef __CUDACC__
#define TPLOAD_HOST_AND_GPU __host__ __device__
#else
#define TPLOAD_HOST_AND_GPU
#endif
