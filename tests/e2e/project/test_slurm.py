"""The shipped sbatch scripts, and srun, on a real Slurm of two nodes with two GPUs each."""

import json
import shutil

import pytest

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf
from support.command import BUILD, ERROR
from support.devices import stand_in
from support.models import Llama
from support.programs import ROOT
from support.reference import slices
from support.saved import read_ranks
from support.slurm import running_slurm

pytestmark = pytest.mark.long

MODEL = Llama(head_dim=16)
TENSORS = MODEL.hf_tensors()
LAUNCH, JOBS = ROOT / "launch", ROOT / "configs" / "jobs"
TPLOAD = BUILD / "tpload"
HOSTS = ["node0", "node0", "node1", "node1"]
TWO_BY_TWO = ["--nodes", 2, "--ntasks-per-node", 2]


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return write_hf(tmp_path_factory.mktemp("shared") / "a model", MODEL, files=2)


@pytest.fixture
def on_second_node(slurm, shared):
    copy = shutil.copytree(shared, slurm.disk(1) / "model")
    yield slurm.local / "model"
    shutil.rmtree(copy)


def cards():
    """Slurm itself sets CUDA_VISIBLE_DEVICES."""
    libraries = stand_in().environment["LD_LIBRARY_PATH"]
    return {"LD_LIBRARY_PATH": libraries}


def load_on_two_nodes(slurm, folder, checkpoint, *options):
    """No option says how many ranks: the script starts one for each GPU."""
    script = [LAUNCH / "many-nodes.sbatch", checkpoint, "--device", "cpu", "--save", "saved"]
    slurm.submit(*script, *options, cwd=folder).succeeded()
    report = json.loads((folder / "load.json").read_text())
    assert [rank["host"] for rank in report["ranks"]] == HOSTS
    assert report["bytes_read"] == byte_count(TENSORS)
    return read_ranks(folder / "saved"), [rank["bytes_read"] for rank in report["ranks"]]


def test_two_nodes_load_from_shared_storage(slurm, shared, tmp_path):
    job = JOBS / "tensor-parallel.json"
    held, read = load_on_two_nodes(slurm, tmp_path, shared, "--config", job)
    assert_ranks_hold(held, slices(TENSORS, MODEL, 4))
    assert all(read)


def test_two_nodes_load_from_the_disk_of_one(slurm, on_second_node, tmp_path):
    job = JOBS / "replicas.json"
    held, read = load_on_two_nodes(slurm, tmp_path, on_second_node, "--config", job)
    assert_ranks_hold(held, slices(TENSORS, MODEL, 2, dp=2))
    assert read[:2] == [0, 0]


def test_stand_in_two_nodes_load_onto_their_gpus(slurm, shared, tmp_path):
    # A task gets only the cards that Slurm names, as under a device cgroup. The stand-in's have the
    # same UUIDs on both nodes, unless the nodes are told apart.
    wrapper = tmp_path / "tpload"
    wrapper.write_text(
        "#!/bin/sh\n"
        "export CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES NCCL_HOSTID=$SLURMD_NODENAME\n"
        f'exec "{TPLOAD}" "$@"\n'
    )
    wrapper.chmod(0o755)
    script = [LAUNCH / "many-nodes.sbatch", shared, "--save", "saved", "--report", "load.json"]
    slurm.submit(*script, cwd=tmp_path, environment=cards() | {"TPLOAD": wrapper}).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(TENSORS, MODEL, 4))
    report = json.loads((tmp_path / "load.json").read_text())
    assert [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:1"] * 2


def test_a_failure_is_the_status_of_the_batch_job(slurm, tmp_path):
    outcome = slurm.submit(*TWO_BY_TWO, LAUNCH / "many-nodes.sbatch", "./nowhere", cwd=tmp_path)
    outcome.failed(1, "nowhere", "is missing")


def test_doctor_shows_the_node_without_the_files(slurm, on_second_node, tmp_path):
    script = [LAUNCH / "many-nodes.sbatch", "doctor", on_second_node, "--json", "--device", "cpu"]
    ranks = json.loads(slurm.submit(*script, cwd=tmp_path).succeeded().stdout)["ranks"]
    assert [rank["host"] for rank in ranks] == HOSTS
    assert [rank["files_seen"] for rank in ranks] == [0, 0, 2, 2]
    assert ["files_seen" in rank["marked"] for rank in ranks] == [True, True, False, False]
    assert all(rank["exchange_rate"] > 0 for rank in ranks)


def test_stand_in_one_node_starts_a_rank_on_each_gpu(slurm, shared, tmp_path):
    script = [LAUNCH / "one-node.sbatch", shared, "--save", "saved", "--report", "load.json"]
    slurm.submit(*script, cwd=tmp_path, environment=cards()).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(TENSORS, MODEL, 2))
    report = json.loads((tmp_path / "load.json").read_text())
    assert [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:1"]


def test_reshard_over_two_nodes(slurm, shared, tmp_path):
    script = [LAUNCH / "reshard.sbatch", shared, "out", "--config", JOBS / "reshard-tp4.json"]
    slurm.submit(*script, cwd=tmp_path).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "out"), slices(TENSORS, MODEL, 4))
    report = json.loads((tmp_path / "reshard.json").read_text())
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node1"]


@pytest.mark.parametrize(
    ("option", "devices"),
    [("--gpus-per-task=1", ["cuda:0", "cuda:0"]), ("--gpus-per-node=2", ["cuda:0", "cuda:1"])],
)
def test_stand_in_tasks_find_their_gpus(slurm, shared, tmp_path, option, devices):
    load = [TPLOAD, "load", shared, "--save", "saved", "--report", "load.json"]
    srun = ["srun", "--mpi=pmix", "-N1", "-n2", option]
    slurm.run(*srun, *load, environment=cards(), cwd=tmp_path).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(TENSORS, MODEL, 2))
    report = json.loads((tmp_path / "load.json").read_text())
    assert [rank["device"] for rank in report["ranks"]] == devices


def test_stand_in_two_tasks_on_one_gpu_are_named(slurm, shared):
    srun = ["srun", "--mpi=pmix", "-N1", "-n2", "--gpus-per-node=1"]
    outcome = slurm.run(*srun, TPLOAD, "load", shared, environment=cards())
    outcome.failed(2, "rank 0 on node", "rank 1 on node", "share the GPU")


def assert_every_task_refuses(output):
    errors = [line for line in output.splitlines() if ERROR in line]
    assert len(errors) == 4, output
    assert all("4 tasks, but MPI sees 1" in line and "--mpi=pmix" in line for line in errors)


def test_srun_without_pmi_is_refused_by_every_task(slurm, shared):
    outcome = slurm.run("srun", *TWO_BY_TWO, TPLOAD, "load", shared)
    assert outcome.status == 2
    assert_every_task_refuses(outcome.stderr)


@pytest.mark.parametrize("step", ["", "srun -N1 -n1"], ids=["in the script", "in a step"])
def test_one_deliberate_process_in_an_allocation(slurm, shared, tmp_path, step):
    command = f"{step} '{TPLOAD}' load '{shared}' --device cpu --save saved"
    slurm.submit(*TWO_BY_TWO, "--wrap", command, cwd=tmp_path).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), [TENSORS])


def test_an_interactive_shell_is_no_task_but_its_steps_are(slurm, shared, tmp_path):
    load = f"'{TPLOAD}' load '{shared}' --device cpu"
    typed = tmp_path / "typed.sh"
    typed.write_text(
        '[ "$SLURM_PROCID" = 0 ] || exit 0\n'
        f"{load} --save saved\n"
        f"srun --overlap -N2 -n4 {load} 2>step.err\n"
    )
    # script(1) gives srun the terminal that --pty needs.
    session = f"srun -N2 --ntasks-per-node 2 --pty sh {typed}"
    slurm.run("script", "--quiet", "--command", session, "/dev/null", cwd=tmp_path)
    assert_ranks_hold(read_ranks(tmp_path / "saved"), [TENSORS])
    assert_every_task_refuses((tmp_path / "step.err").read_text())
