import sys

import torch

import tpload

# Under torchrun, each rank gets its slices; alone, the whole model.
model = tpload.from_pretrained(sys.argv[1], dtype=torch.bfloat16, tp_plan="auto")
print(model.generate(torch.tensor([[1, 2, 3]], device=model.device), max_new_tokens=5).tolist())
