"""The torch side of launch/quickstart.sh: write a Meta checkpoint, then check what was loaded."""

import argparse
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

SHARDS = 2
DIM, LAYERS, HEADS, KV_HEADS, FFN, VOCABULARY = 384, 4, 12, 6, 1152, 6000
KV_DIM = DIM // HEADS * KV_HEADS

# A weight's shape, and the axis that tensor parallelism cuts; None keeps it whole on every rank.
Split = tuple[tuple[int, ...], int | None]
OUTER_WEIGHTS: dict[str, Split] = {
    "tok_embeddings": ((VOCABULARY, DIM), 0),
    "norm": ((DIM,), None),
    "output": ((VOCABULARY, DIM), 0),
}
LAYER_WEIGHTS: dict[str, Split] = {
    "attention_norm": ((DIM,), None),
    "attention.wq": ((DIM, DIM), 0),
    "attention.wk": ((KV_DIM, DIM), 0),
    "attention.wv": ((KV_DIM, DIM), 0),
    "attention.wo": ((DIM, DIM), 1),
    "ffn_norm": ((DIM,), None),
    "feed_forward.w1": ((FFN, DIM), 0),
    "feed_forward.w2": ((DIM, FFN), 1),
    "feed_forward.w3": ((FFN, DIM), 0),
}


def slices_of(rank: int, ranks: int) -> dict[str, torch.Tensor]:
    """One rank's part of the same seeded model, cut by plain torch."""
    modules = OUTER_WEIGHTS | {
        f"layers.{layer}.{module}": split
        for layer in range(LAYERS)
        for module, split in LAYER_WEIGHTS.items()
    }
    generator = torch.Generator().manual_seed(0)
    slices = {}
    for module, (shape, axis) in modules.items():
        whole = torch.randn(shape, generator=generator).to(torch.bfloat16)
        part = whole if axis is None else whole.chunk(ranks, axis)[rank]
        slices[f"{module}.weight"] = part.clone(memory_format=torch.contiguous_format)
    return slices


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    params = {
        "dim": DIM,
        "n_layers": LAYERS,
        "n_heads": HEADS,
        "n_kv_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "multiple_of": 192,
        "norm_eps": 1e-5,
    }
    (folder / "params.json").write_text(json.dumps(params))
    for shard in range(SHARDS):
        torch.save(slices_of(shard, SHARDS), folder / f"consolidated.{shard:02}.pth")
    print(f"quickstart: wrote a small Llama in {SHARDS} shards with torch.save")


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def check(folder: Path, ranks: int) -> None:
    checked = 0
    for rank in range(ranks):
        loaded: dict[str, torch.Tensor] = {}
        for part in folder.glob(f"model-rank-{rank}-part-*.safetensors"):
            loaded |= load_file(part)
        expected = slices_of(rank, ranks)
        if stray := loaded.keys() ^ expected.keys():
            sys.exit(f"quickstart: FAILED: missing or unexpected on rank {rank}: {sorted(stray)}")
        for name, tensor in expected.items():
            if not same_bits(loaded[name], tensor):
                sys.exit(f"quickstart: FAILED: {name} on rank {rank} differs from torch's slice")
        checked += len(expected)
    print(f"quickstart: OK: all {checked} tensors on {ranks} ranks equal torch's, bit for bit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    device_step = steps.add_parser("device", help="print cuda if each rank has a GPU, else cpu")
    device_step.add_argument("ranks", type=int)
    write_step = steps.add_parser("write", help="write the checkpoint")
    write_step.add_argument("folder", type=Path)
    check_step = steps.add_parser("check", help="check a folder written by tpload load --save")
    check_step.add_argument("folder", type=Path)
    check_step.add_argument("ranks", type=int)

    arguments = parser.parse_args()
    if arguments.step == "device":
        print("cuda" if torch.cuda.device_count() >= arguments.ranks else "cpu")
    elif arguments.step == "write":
        write(arguments.folder)
    else:
        check(arguments.folder, arguments.ranks)


if __name__ == "__main__":
    main()
