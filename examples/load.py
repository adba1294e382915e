import sys

import torch

import tpload

weights = tpload.load(sys.argv[1], dtype=torch.float16)  # This rank's slices.
print(weights["model.layers.0.mlp.up_proj.weight"].shape)
