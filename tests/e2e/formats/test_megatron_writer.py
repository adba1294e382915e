"""Checkpoints of megatron-core's own models, which its own code shards, on real gloo ranks.

The training script needs a GPU, so the dict around a model and the mp_rank names are made here.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
from unittest import mock

import pytest
import torch

from support.bits import assert_ranks_hold
from support.gloo import on_gloo_ranks
from support.megatron import write_rank
from support.resharding import reshard

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.tensor([[3, 14, 15, 9, 2, 60, 5, 35]])
COMMON = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "max_position_embeddings": 16,
    "padded_vocab_size": 64,
    "params_dtype": torch.float32,
}
LLAMA = COMMON | {
    "group_query_attention": True,
    "num_query_groups": 4,
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "add_bias_linear": True,
    "untie_embeddings_and_output_weights": True,
}
GPT2 = COMMON | {
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "add_bias_linear": True,
    "untie_embeddings_and_output_weights": False,
}
MIXTRAL = LLAMA | {"add_bias_linear": False, "num_experts": 4}
YARN = {
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 8.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 4.0,
    "yarn_beta_slow": 0.05,
    "yarn_correction_range_round_to_int": True,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}


@pytest.fixture(scope="module")
def core():
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("megatron-core is not installed")
    # It decorates its fused kernels with a compiler that newer releases of torch have dropped.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        import megatron.core.dist_checkpointing.strategies.filesystem_async
        import megatron.core.models.gpt.gpt_layer_specs
    return megatron.core


def stay_on_the_host(core):
    """Only ever called in a forked rank, so nothing needs undoing."""
    torch.compiler.set_stance("force_eager")
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    core.tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
    core.transformer.moe.moe_utils.te_general_gemm = None
    writer = core.dist_checkpointing.strategies.filesystem_async
    writer._get_write_results_queue = lambda: multiprocessing.get_context("fork").Manager().Queue()


def build_chunks(core, settings, tp=1, pp=1, virtual=None, ep=1):
    stay_on_the_host(core)
    grid = core.parallel_state
    grid.initialize_model_parallel(tp, pp, virtual, expert_model_parallel_size=ep)
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": virtual,
        "expert_model_parallel_size": ep,
    }
    args, experts = argparse.Namespace(**settings, **sizes), settings.get("num_experts")
    known = core.transformer.TransformerConfig.__dataclass_fields__
    config = core.transformer.TransformerConfig(
        **{key: value for key, value in vars(args).items() if key in known},
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        num_moe_experts=experts,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    # The training script hands these over under a prefix, outside the config's fields.
    for key in YARN.keys() & settings.keys():
        setattr(config, f"yarn_{key.removeprefix('yarn_')}", settings[key])
    layer = core.models.gpt.gpt_layer_specs.get_gpt_layer_local_spec(
        experts, normalization=args.normalization, qk_layernorm=config.qk_layernorm
    )
    stage, last = grid.get_pipeline_model_parallel_rank(), (virtual or 1) - 1
    return args, [
        core.models.gpt.GPTModel(
            *(config, layer, args.padded_vocab_size, args.max_position_embeddings),
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (pp - 1, last),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            seq_len_interpolation_factor=settings.get("rotary_seq_len_interpolation_factor"),
            vp_stage=chunk if virtual else None,
        ).eval()
        for chunk in range(last + 1)
    ]


def sharded(chunks):
    return {f"model{number}": chunk.sharded_state_dict() for number, chunk in enumerate(chunks)}


def save_dist(core, folder, args, chunks):
    folder.mkdir(exist_ok=True)
    core.dist_checkpointing.save(
        sharded(chunks) | {"args": args, "checkpoint_version": 3.0}, folder
    )


def save_whole(core, root, settings):
    args, [model] = build_chunks(core, settings)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    save_dist(core, root / "whole", args, [model])
    with torch.no_grad():
        future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        torch.save(model(TOKENS, torch.arange(8)[None], future), root / "logits.pt")


def save_sharded(core, root, settings, mesh):
    args, chunks = build_chunks(core, settings, **mesh)
    states = core.dist_checkpointing.load(sharded(chunks), root / "whole")
    for number, chunk in enumerate(chunks):
        chunk.load_state_dict(states[f"model{number}"])
    save_dist(core, root / "dist", args, chunks)
    grid = core.parallel_state
    name = f"mp_rank_{grid.get_tensor_model_parallel_rank():02}"
    name += f"_{grid.get_pipeline_model_parallel_rank():03}" if "pp" in mesh else ""
    name += f"_{grid.get_expert_model_parallel_rank():03}" if "ep" in mesh else ""
    write_rank(root / "ranks", name, args, [c.state_dict_for_save_checkpoint() for c in chunks])


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        (LLAMA, {"tp": 2, "pp": 2, "virtual": 2}),
        (GPT2, {"tp": 2, "pp": 2}),
        (MIXTRAL, {"pp": 2, "ep": 2}),
    ],
    ids=["llama", "gpt2", "mixtral"],
)
def test_transformers_computes_the_same_logits(core, load, tmp_path, settings, mesh):
    import transformers

    on_gloo_ranks(1, save_whole, core, tmp_path, settings)
    on_gloo_ranks(4, save_sharded, core, tmp_path, settings, mesh)

    whole = load(tmp_path / "whole", "--layout", "hf")
    for saved in ["dist", "ranks"]:
        assert_ranks_hold(load(tmp_path / saved, "--layout", "hf").ranks, whole.ranks)

    [weights] = whole.folder.glob("*.safetensors")
    weights.rename(whole.folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(whole.folder)
    with torch.no_grad():
        logits = model.eval()(TOKENS).logits
    torch.testing.assert_close(logits, torch.load(tmp_path / "logits.pt"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        LLAMA | YARN,
        LLAMA | YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        LLAMA | YARN | {"yarn_correction_range_round_to_int": False},
        LLAMA | {"rotary_seq_len_interpolation_factor": 4},
        MIXTRAL | {"qk_layernorm": True, "moe_router_pre_softmax": True},
    ],
    ids=["yarn", "yarn's magnitude", "unrounded yarn", "linear", "pre_softmax"],
)
def test_translated_args_give_the_same_logits(core, tmp_path, settings):
    import transformers

    on_gloo_ranks(1, save_whole, core, tmp_path, settings | {"kv_channels": 16})
    out = reshard(tmp_path / "whole", tmp_path / "out", "--to", "hf")
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits
    torch.testing.assert_close(logits, torch.load(tmp_path / "logits.pt"), atol=1e-4, rtol=1e-4)
