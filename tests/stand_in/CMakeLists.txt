# A strict stand-in for CUDA, NCCL and LibTorch, on which the GPU path runs without a GPU.
