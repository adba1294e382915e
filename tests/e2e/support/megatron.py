"""Megatron's mp_rank folders, built with torch from the description in Megatron's source."""

import argparse
import re

import torch

from support.models import random_tensors


def llama_weights(model, biases=False):
    tensors = model.hf_tensors()
    projections = {name: t for name, t in tensors.items() if biases and "_proj" in name}
    shapes = {name.replace("weight", "bias"): t.shape[:1] for name, t in projections.items()}
    return tensors | random_tensors(shapes, model.dtype)


def llama_args(model, tp, stages, **changes):
    settings = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn,
        "num_attention_heads": model.heads,
        "group_query_attention": True,
        "num_query_groups": model.kv_heads,
        "swiglu": True,
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "add_bias_linear": False,
        "untie_embeddings_and_output_weights": not model.tied,
        "vocab_size": model.vocabulary,
        "make_vocab_size_divisible_by": 16,
        "padded_vocab_size": model.vocabulary + -model.vocabulary % (16 * tp),
        "params_dtype": model.dtype,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": stages,
    }
    return argparse.Namespace(**settings | changes)


def layer_slices(weights, layer, args, rank):
    """One rank's part of a layer, under the names of the Transformer Engine spec."""
    tp, prefix = args.tensor_model_parallel_size, f"model.layers.{layer}."
    own = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
    held = {
        "self_attention.linear_qkv.layer_norm_weight": own["input_layernorm.weight"],
        "self_attention.linear_qkv._extra_state": torch.zeros(4, dtype=torch.uint8),
        "mlp.linear_fc1.layer_norm_weight": own["post_attention_layernorm.weight"],
    }
    for kind in ["weight", "bias"] if args.add_bias_linear else ["weight"]:
        groups = [own[f"self_attn.{x}_proj.{kind}"].chunk(args.num_query_groups) for x in "qkv"]
        fused = torch.cat([part for group in zip(*groups, strict=True) for part in group])
        held[f"self_attention.linear_qkv.{kind}"] = fused.chunk(tp)[rank]
        halves = [own[f"mlp.{x}_proj.{kind}"].chunk(tp)[rank] for x in ("gate", "up")]
        held[f"mlp.linear_fc1.{kind}"] = torch.cat(halves)
        for name, source in [
            ("self_attention.linear_proj", "self_attn.o"),
            ("mlp.linear_fc2", "mlp.down"),
        ]:
            whole = own[f"{source}_proj.{kind}"]
            held[f"{name}.{kind}"] = whole.chunk(tp, 1)[rank] if kind == "weight" else whole
    return held


def stage_state(weights, layers, args, rank):
    def vocabulary_slice(whole):
        padding = whole.new_full((args.padded_vocab_size - len(whole), whole.shape[1]), 9)
        return torch.cat([whole, padding]).chunk(args.tensor_model_parallel_size)[rank]

    embedding, state = weights["model.embed_tokens.weight"], {}
    if 0 in layers:
        state["embedding.word_embeddings.weight"] = vocabulary_slice(embedding)
    for local, layer in enumerate(layers):
        held = layer_slices(weights, layer, args, rank)
        state |= {f"decoder.layers.{local}.{name}": tensor for name, tensor in held.items()}
    if args.num_layers - 1 in layers:
        state["decoder.final_layernorm.weight"] = weights["model.norm.weight"]
        if "lm_head.weight" in weights or 0 not in layers:
            state["output_layer.weight"] = vocabulary_slice(
                weights.get("lm_head.weight", embedding)
            )
    return {name: tensor.clone() for name, tensor in state.items()}


def as_legacy(state):
    """The nested dicts and the names from before megatron-core."""
    renamed = {
        "self_attention.linear_qkv.layer_norm_weight": "input_norm.weight",
        "mlp.linear_fc1.layer_norm_weight": "post_attention_norm.weight",
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1": "dense_h_to_4h",
        "linear_fc2": "dense_4h_to_h",
        "final_layernorm": "final_norm",
        "decoder": "encoder",
    }
    nested = {}
    for name, tensor in state.items():
        old_name = re.sub("|".join(renamed), lambda found: renamed[found[0]], name)
        module, _, rest = old_name.partition(".")
        nested.setdefault(module, {})[rest] = tensor
    head = (
        {"word_embeddings_for_head": nested.pop("output_layer")} if "output_layer" in nested else {}
    )
    return {"language_model": nested} | head


def write_rank(root, folder_name, args, chunks, **changes):
    models = {f"model{n if len(chunks) > 1 else ''}": chunk for n, chunk in enumerate(chunks)}
    saved = {"args": args, "checkpoint_version": 3.0, "iteration": 70} | models
    saved["optimizer"] = {"state": {0: {"exp_avg": torch.ones(3)}}}
    path = root / "iter_0000070" / folder_name / "model_optim_rng.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved | changes, path)
    (root / "latest_checkpointed_iteration.txt").write_text("70")


def write_megatron(root, weights, args, layers_by_stage=None, convert=dict, **changes):
    """`layers_by_stage` lists, for each stage, the layers of each of its virtual stages."""
    layers_by_stage = layers_by_stage or [[range(args.num_layers)]]
    for rank in range(args.tensor_model_parallel_size):
        for stage, virtual in enumerate(layers_by_stage):
            suffix = f"_{stage:03}" if len(layers_by_stage) > 1 else ""
            chunks = [convert(stage_state(weights, layers, args, rank)) for layers in virtual]
            write_rank(root, f"mp_rank_{rank:02}{suffix}", args, chunks, **changes)
    return root
