"""Writes a LoRA adapter with random values, to try --adapter on: random_lora.py MODEL OUT"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained(sys.argv[1])
get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(sys.argv[2])
