"""The digest, in NumPy, from its description in docs/saved-format.md."""

import numpy as np
import torch


def mix(index):
    z = (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def digest_of_bytes(data):
    words = np.frombuffer(data + bytes(-len(data) % 4), "<u4").astype(np.uint64)
    position = np.arange(len(words))
    word_keys = (mix(position % 1024) >> np.uint64(32)) | np.uint64(1)
    block_keys = mix(1024 + position // 1024) | np.uint64(1)
    return f"{int((words * word_keys * block_keys).sum(dtype=np.uint64)):016x}"


def digest_of_tensor(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return digest_of_bytes(flat.view(torch.uint8).numpy().tobytes())


def digests_of(tensors):
    return {name: digest_of_tensor(tensor) for name, tensor in tensors.items()}
