import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tpload

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
tpload.load_into(model, sys.argv[1])
print(model.eval()(torch.tensor([[1, 2, 3]], device=model.device)).logits[0, -1].argmax().item())
