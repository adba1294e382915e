"""The checkpoints that the engines' tests load."""

import shutil
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp

from support import hybrid_families, latent_families, megatron
from support.checkpoints import write_safetensors
from support.models import Llama
from support.quantized import Awq, Fp8, Gptq, quantized
from support.resharding import read_hf, reshard
from support.tiny_families import tiny_model

LLAMA = Llama(heads=4, kv_heads=4, head_dim=64, ffn_multiple=256, vocabulary=100)

PLAIN = """llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox opt olmo2 granite
    mixtral qwen3_moe gpt_oss""".split()  # noqa: SIM905
HYBRID = ["qwen3_next", "qwen2_5_vl", "qwen3_vl_moe", "falcon_h1", "nemotron_h", "llama4_text"]
LATENT = ["deepseek_v3", "glm4_moe", "falcon", "whisper"]


def write_family(family, folder):
    if family in hybrid_families.SETTINGS:
        return hybrid_families.write_published(family, folder)
    if family in latent_families.CASES:
        return latent_families.write_published(folder, family)
    tiny_model(family).save_pretrained(folder)
    return folder


def stored_bytes(folder):
    return sum(each.nbytes for each in read_hf(folder).values())


@dataclass(frozen=True)
class Compressed:
    """compressed-tensors: 4 bits in groups, or 8 for each channel."""

    bits: int

    def config(self):
        weights = {"num_bits": self.bits, "type": "int", "symmetric": True}
        group = {"targets": ["Linear"], "weights": weights | {"strategy": "channel"}}
        if self.bits == 4:
            group["weights"] |= {"strategy": "group", "group_size": 32}
        else:
            group["input_activations"] = weights | {"strategy": "token", "dynamic": True}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if self.bits == 4 else "int-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }

    def draw(self, rows, columns):
        if self.bits == 8:
            weight = torch.randint(-128, 128, (rows, columns)).char()
            return {"weight": weight, "weight_scale": torch.rand(rows, 1)}
        return {
            "weight_packed": torch.randint(2**31, (rows, columns // 8)).int(),
            "weight_scale": torch.rand(rows, columns // 32).bfloat16(),
            "weight_shape": torch.tensor([rows, columns]),
        }


FORMS = {
    "fp8-block": (Fp8("block", 128), {"activation_scheme": "dynamic"}),
    "fp8-tensor": (Fp8("tensor"), {"activation_scheme": "static"}),
    "gptq": (Gptq(group=32), {"sym": True}),
    "awq": (Awq(group=32), {"zero_point": True}),
    "w4a16": (Compressed(4), {}),
    "w8a8": (Compressed(8), {}),
}


def with_experts(config, tensors):
    """The Llama as a Qwen3 with four experts."""
    config = config | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": LLAMA.ffn}
    result = {name: each for name, each in tensors.items() if ".mlp." not in name}
    for name in tensors.keys() - result.keys():
        result |= {name.replace("mlp", f"mlp.experts.{i}"): tensors[name] + i for i in range(4)}
    for layer in (f"model.layers.{i}" for i in range(LLAMA.layers)):
        result[f"{layer}.mlp.gate.weight"] = torch.randn(4, LLAMA.hidden)
        result |= {f"{layer}.self_attn.{x}_norm.weight": torch.randn(LLAMA.head_dim) for x in "qk"}
    return config, result


def write_quantised(form, folder):
    scheme, settings = FORMS[form.split()[0]]
    config, tensors = LLAMA.hf_config(), LLAMA.hf_tensors()
    if "experts" in form:
        config, tensors = with_experts(config, tensors)
    tensors = quantized(tensors, scheme)
    for name in [name for name in tensors if "experts" in name and "input_scale" in name]:
        tensors[name] = torch.tensor(0.5)  # vLLM compares those of an expert.
    config["quantization_config"] = scheme.config() | settings
    return write_safetensors(folder, tensors, config, files=2)


def write_other_format(form, folder, other):
    """Of the Llama in `folder`."""
    tensors = LLAMA.hf_tensors()
    if form == "megatron":
        megatron.write_megatron(other, tensors, megatron.llama_args(LLAMA, 4, 1))
    elif form == "dcp":
        wrapped = {f"_orig_mod.{name}": each for name, each in tensors.items()}
        dcp.save({"model": wrapped}, checkpoint_id=other, no_dist=True)
    elif form == "saved":
        reshard(folder, other, "--tp", 4, "--layout", "vllm")
    else:
        other.mkdir()
        torch.save(tensors, other / "pytorch_model.bin")
    shutil.copy(folder / "config.json", other)
    return other


EXPERTS, EXPERT_LAYERS = 120, 3


def write_many_experts(folder):
    """Enough tensors for a recording to be cached, in files that end within a layer."""
    import transformers

    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": EXPERT_LAYERS, "vocab_size": 100, "moe_intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(num_experts=EXPERTS, head_dim=64, **sizes)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder, max_shard_size="10MB")
    return folder


def write_runnable(family, folder):
    """With heads as wide as vLLM's attention needs, and weights that make tokens differ."""
    import transformers

    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
