"""Times `tpload plan` on a Llama-405B-shaped checkpoint of sparse files: python3 bench/planning.py

It imports no torch, as a child's peak memory starts from that of its parent.
"""

import argparse
import json
import math
import resource
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN, FFN, HEADS, KV_HEADS, VOCABULARY = 16384, 53248, 128, 8, 128256
TENSORS_PER_FILE = 6
MOST_SECONDS = 2
MOST_MIB = 1024

MESH = ["--tp", "8", "--pp", "16", "--dp", "8"]
BUDGETS = ",".join(f"{stage}={40 if stage % 2 else 80}GiB" for stage in range(16))
CASES = {
    "layers dealt evenly": [],
    "cut by memory": ["--device-map", "auto", "--max-memory", BUDGETS, "--reserve", "30GiB"],
    "--exchange never": ["--exchange", "never"],
}


def shapes_of(layers: int) -> dict[str, list[int]]:
    kv_rows = HIDDEN // HEADS * KV_HEADS
    in_layer = {
        **{f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qo"},
        **{f"self_attn.{name}_proj": [kv_rows, HIDDEN] for name in "kv"},
        **{f"mlp.{name}_proj": [FFN, HIDDEN] for name in ("gate", "up")},
        "mlp.down_proj": [HIDDEN, FFN],
        **{f"{name}_layernorm": [HIDDEN] for name in ("input", "post_attention")},
    }
    modules = {"model.embed_tokens": [VOCABULARY, HIDDEN]}
    for layer in range(layers):
        modules |= {f"model.layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    modules |= {"model.norm": [HIDDEN], "lm_head": [VOCABULARY, HIDDEN]}
    return {f"{module}.weight": shape for module, shape in modules.items()}


def write_sparse(path: Path, shapes: dict[str, list[int]]) -> int:
    """A real safetensors header before a hole. Returns the bytes of its tensors."""
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return end


def write_checkpoint(folder: Path, layers: int) -> int:
    tensors = list(shapes_of(layers).items())
    starts = range(0, len(tensors), TENSORS_PER_FILE)
    weight_map: dict[str, str] = {}
    total = 0
    for number, start in enumerate(starts, 1):
        name = f"model-{number:05}-of-{len(starts):05}.safetensors"
        shapes = dict(tensors[start : start + TENSORS_PER_FILE])
        total += write_sparse(folder / name, shapes)
        weight_map |= dict.fromkeys(shapes, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    sizes = {"dim": HIDDEN, "hidden_dim": FFN, "n_heads": HEADS, "n_kv_heads": KV_HEADS}
    config = {"model_type": "llama", "n_layers": layers, "vocab_size": VOCABULARY, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return total


def time_plan(command: list[str], total: int) -> float:
    began = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    seconds = time.perf_counter() - began
    ranks = json.loads(output)["ranks"]
    read = sum(rank["bytes_read"] for rank in ranks)
    expected = sum(rank["bytes_placed"] for rank in ranks) if "never" in command else total
    if len(ranks) != 1024 or read != expected:
        sys.exit(f"the plan has {len(ranks)} ranks read {read} bytes, not 1024 and {expected}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpload", type=Path, default=Path(__file__).parents[1] / "build/tpload")
    parser.add_argument("--layers", type=int, default=126, help="16 or more")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        total = write_checkpoint(Path(folder), arguments.layers)
        print(f"{total / 1e9:.0f} GB in {arguments.layers} layers, for tp 8 x pp 16 x dp 8")
        for case, options in CASES.items():
            command = [str(arguments.tpload), "plan", folder, "--json", *MESH, *options]
            seconds = statistics.median(time_plan(command, total) for _ in range(arguments.repeats))
            print(f"{case:20} {seconds:.3f} s")
            slowest = max(slowest, seconds)
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{'peak memory':20} {peak_mib:.0f} MiB")
    if slowest > MOST_SECONDS or peak_mib > MOST_MIB:
        sys.exit(f"missed the target of {MOST_SECONDS} s and {MOST_MIB} MiB")


if __name__ == "__main__":
    main()
