"""A model with code of its own, which resembles no built-in family."""

from typing import ClassVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


class OwnConfig(PreTrainedConfig):
    model_type = "own"

    def __init__(
        self,
        vocab_size=40,
        width=24,
        inner=None,
        num_hidden_layers=4,
        every=2,
        num_experts=4,
        biased=False,
        **others,
    ):
        self.vocab_size, self.width, self.num_hidden_layers = vocab_size, width, num_hidden_layers
        self.inner, self.every, self.num_experts, self.biased = inner, every, num_experts, biased
        super().__init__(**others)


class Expert(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu())


class Block(nn.Module):
    def __init__(self, config, number):
        super().__init__()
        inner = config.inner or int(config.width * 2.5)
        self.is_sparse = (number + 1) % config.every == 0
        if self.is_sparse:
            self.router = nn.Linear(config.width, config.num_experts, bias=False)
            self.experts = nn.ModuleList(
                Expert(config.width, inner + 2) for _ in range(config.num_experts)
            )
        else:
            self.widen = nn.Linear(config.width, inner, bias=config.biased)
            self.narrow = nn.Linear(inner, config.width, bias=config.biased)

    def forward(self, x):
        if not self.is_sparse:
            return self.narrow(self.widen(x).tanh())
        shares = self.router(x).softmax(-1)
        return sum(expert(x) * shares[..., [i]] for i, expert in enumerate(self.experts)).tanh()


class OwnModel(PreTrainedModel):
    config_class = OwnConfig
    _no_split_modules: ClassVar = ["Block"]
    _keep_in_fp32_modules_strict: ClassVar = ["router"]
    _tp_plan: ClassVar = {"blocks.*.widen": "colwise", "blocks.*.narrow": "rowwise"}

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        for block in self.blocks:
            x = x + block(x)
        return x
