"""Checks the estimates of `tpload plan` against real loads: .venv/bin/python bench/estimate.py

The loads run between two network namespaces, over a link that the kernel holds to a rate.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import sparse
from two_nodes import TwoNodes, become_first_node, two_nodes

MODEL = sparse.llama(hidden=1024, ffn=2816, heads=32, layers=4, vocabulary=2048)
MOST_TIME_ERROR = 0.25
MOST_BYTES_ERROR = 0.05

# By default Open MPI sends a long message only once the receiver has answered, and over TCP that
# answer waits behind the weights that flow the other way. These send every chunk at once.
EAGER = dict.fromkeys(["eager_limit", "rndv_eager_limit", "max_send_size"], 1 << 20)

Weights = dict[str, NDArray[np.float16]]


@dataclass(frozen=True)
class Case:
    tp: int
    dp: int
    nodes_with_files: int
    megabits: tuple[int, ...]

    def mesh(self) -> str:
        return f"--tp {self.tp} --dp {self.dp}"

    def options(self) -> list[str]:
        return [*self.mesh().split(), "--io", "buffered", "--staging", "16MiB"]

    def ranks_per_node(self) -> int:
        return self.tp * self.dp // 2


CASES = [
    Case(tp=4, dp=1, nodes_with_files=1, megabits=(100, 200)),
    Case(tp=1, dp=2, nodes_with_files=2, megabits=(100, 200)),
    Case(tp=2, dp=2, nodes_with_files=2, megabits=(100, 200)),
    Case(tp=1, dp=6, nodes_with_files=2, megabits=(100, 200)),
    Case(tp=4, dp=1, nodes_with_files=2, megabits=(20,)),
]


def write_checkpoint(folder: Path) -> Weights:
    generator = np.random.default_rng(0)
    weights = {
        name: generator.integers(0x7C00, size=shape, dtype=np.uint16).view(np.float16)  # Finite.
        for name, (_, shape) in MODEL.tensors.items()
    }
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(MODEL.config))
    return weights


def check_bits(saved: Path, weights: Weights, case: Case) -> None:
    for rank in range(case.tp * case.dp):
        held: Weights = {}
        for part in saved.glob(f"model-rank-{rank}-part-*.safetensors"):
            held |= load_file(part)
        for name, whole in weights.items():
            axis = 1 if name.split(".")[-2] in ("o_proj", "down_proj") else 0
            expected = np.split(whole, case.tp, axis)[rank % case.tp] if whole.ndim > 1 else whole
            if name not in held or held[name].tobytes() != expected.tobytes():
                sys.exit(f"{case.mesh()}: {name} is wrong or missing on rank {rank}")
    shutil.rmtree(saved)


@dataclass(frozen=True)
class Outcome:
    seconds: float
    busier_direction: int  # In bytes.


def estimate(tpload: Path, scratch: Path, case: Case, megabits: int) -> Outcome:
    command = [str(tpload), "plan", str(scratch / "model"), "--json", *case.options()]
    command += [f"--ranks-per-node={case.ranks_per_node()}", f"--link-rate={megabits}Mbit/s"]
    command += [f"--nodes-with-files={case.nodes_with_files}"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return Outcome(found["estimate"]["seconds"], found["estimate"]["limits"]["link"]["bytes"])


def measure(tpload: Path, scratch: Path, case: Case, nodes: TwoNodes, eager: bool) -> Outcome:
    report = scratch / "report.json"
    command = [str(tpload), "load", *case.options(), "--device=cpu", "--timeout=60"]
    command += [f"--report={report}", f"--save={scratch / 'saved'}"]
    folders = ["model" if node < case.nodes_with_files else "nothing" for node in range(2)]
    before = nodes.bytes_sent()
    commands = [[*command, str(scratch / name)] for name in folders]
    nodes.mpirun(case.ranks_per_node(), commands, EAGER if eager else {})
    sent = [now - then for now, then in zip(nodes.bytes_sent(), before, strict=True)]
    return Outcome(json.loads(report.read_text())["seconds"], max(sent))


def print_row(case: Case, megabits: int, estimated: Outcome, measured: Outcome) -> None:
    cells = [
        f"`{case.mesh()}`",
        "Both" if case.nodes_with_files == 2 else "The first",
        f"{megabits} Mbit/s",
        *(f"{outcome.busier_direction / 1e6:.1f}" for outcome in (estimated, measured)),
        *(f"{outcome.seconds:.2f} s" for outcome in (estimated, measured)),
        f"{measured.seconds / estimated.seconds:.2f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpload", type=Path, default=Path(__file__).parents[1] / "build/tpload")
    parser.add_argument("--plain-mpi", action="store_true", help="leave Open MPI's TCP as it comes")
    arguments = parser.parse_args()
    tpload = arguments.tpload.resolve()
    become_first_node()

    print("| Mesh | Nodes with files | Link | MB planned | MB counted | Estimate | Load | Ratio |")
    print("|---" * 8 + "|")
    time_error = bytes_error = 0.0
    with tempfile.TemporaryDirectory() as folder, two_nodes(Path(folder)) as nodes:
        scratch = Path(folder)
        weights = write_checkpoint(scratch / "model")
        for case, megabits in [(one, rate) for one in CASES for rate in one.megabits]:
            nodes.limit_link(megabits * 10**6)
            estimated = estimate(tpload, scratch, case, megabits)
            measured = measure(tpload, scratch, case, nodes, eager=not arguments.plain_mpi)
            check_bits(scratch / "saved", weights, case)
            print_row(case, megabits, estimated, measured)
            time_error = max(time_error, abs(measured.seconds / estimated.seconds - 1))
            bytes_ratio = measured.busier_direction / estimated.busier_direction
            bytes_error = max(bytes_error, abs(bytes_ratio - 1))
    print(f"\n{MODEL.bytes() / 1e6:.0f} MB of weights; every rank's bits equal NumPy's slices")
    print(f"worst errors: {time_error:.1%} in time, {bytes_error:.1%} in bytes")
    if time_error > MOST_TIME_ERROR or bytes_error > MOST_BYTES_ERROR:
        sys.exit(f"missed the targets of {MOST_TIME_ERROR:.0%} and {MOST_BYTES_ERROR:.0%}")


if __name__ == "__main__":
    main()
