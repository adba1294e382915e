"""launch/mpirun.sh, the job files, and launches whose tasks cannot reach each other."""

import json
import os
import shutil

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import BUILD, execute, run
from support.devices import stand_in
from support.models import Llama
from support.programs import ROOT
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama()
JOBS = ROOT / "configs" / "jobs"
ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
STEP = ALLOCATION | {"SLURM_STEP_NUM_TASKS": 4}


@pytest.fixture
def checkpoint(tmp_path):
    return write_hf(tmp_path / "a model", MODEL)


def mpirun_script(*arguments, cwd, **environment):
    environment["OMPI_MCA_rmaps_base_oversubscribe"] = 1
    environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    if BUILD != ROOT / "build":
        environment["TPLOAD"] = BUILD / "tpload"
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    return execute([ROOT / "launch" / "mpirun.sh", *arguments], settings, 120, cwd=cwd)


def test_the_script_passes_options_to_mpirun_and_to_tpload(checkpoint, tmp_path):
    options = ["--config", JOBS / "replicas.json", "--device", "cpu", "--save", "saved"]
    assert mpirun_script("-np", 4, "--", checkpoint, *options, cwd=tmp_path).stderr == ""
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 2, dp=2))


def test_stand_in_the_script_starts_a_rank_for_each_visible_gpu(tmp_path):
    cards = stand_in(CUDA_VISIBLE_DEVICES="4,6").environment
    found = json.loads(mpirun_script("doctor", "--json", cwd=tmp_path, **cards).succeeded().stdout)
    assert [rank["device"] for rank in found["ranks"]] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("job", sorted(JOBS.iterdir()), ids=lambda job: job.name)
def test_job_files_hold_valid_options(checkpoint, tmp_path, job):
    report = ["--report", tmp_path / "report.json"]
    if job.name.startswith("reshard"):
        run("reshard", checkpoint, tmp_path / "out", "--config", job, *report).succeeded()
    else:
        run("load", checkpoint, "--device", "cpu", "--config", job, *report, ranks=2).succeeded()


@pytest.mark.parametrize(
    ("variables", "gpu_options"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, ["--gpu-bind=none"]),
        ({"SLURM_TRES_PER_TASK": "gres/gpu:1"}, ["--gpu-bind=none"]),
        ({"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu:h100=1"}, ["--gpu-bind=none"]),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=1"}, ["--gpu-bind=none"]),
        ({"SLURM_TRES_PER_TASK": "cpu=4"}, ["--gres", "gpu:2"]),
    ],
    ids=["up to 23.02", "23.11", "later, with a type", "later", "only CPUs for each task"],
)
def test_the_batch_script_lets_tasks_see_all_gpus(tmp_path, variables, gpu_options):
    """The variables are spelled as in those releases' sources. This srun prints its arguments."""
    for program in ["srun", "squeue"]:
        (tmp_path / program).symlink_to(shutil.which("echo"))
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_GPUS_ON_NODE": "2", "TPLOAD": "tpload"}
    environment = job | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    outcome = execute(["bash", ROOT / "launch" / "many-nodes.sbatch", "model"], environment, 120)
    options = outcome.succeeded().stdout.partition("--cpu-bind=none")[2].split()
    assert options == [*gpu_options, "tpload", "load", "model"]


def load_alone(checkpoint, environment):
    return run("load", checkpoint, "--device", "cpu", rank_environment=lambda rank: environment)


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [
        (STEP, "--mpi=pmix"),
        (STEP | {"SLURM_PROCID": 3}, "--mpi=pmix"),
        (STEP | {"SLURM_PTY_PORT": 1}, "--mpi=pmix"),
        ({"TORCHELASTIC_RUN_ID": "none", "RANK": 1, "WORLD_SIZE": 4}, "use mpirun or srun"),
        ({"MPI_LOCALRANKID": 0, "PMI_RANK": 0, "PMI_SIZE": 4}, "that tpload was built for"),
    ],
    ids=["srun", "its last task", "srun from an interactive shell", "torchrun", "another MPI's"],
)
def test_tasks_that_would_each_be_alone_are_refused(checkpoint, environment, remedy):
    load_alone(checkpoint, environment).failed(2, "4 tasks", "sees 1", remedy)


@pytest.mark.parametrize("environment", [ALLOCATION, STEP | {"SLURM_STEP_NUM_TASKS": 1}])
def test_one_deliberate_process_in_an_allocation_loads(checkpoint, environment):
    assert "on 1 rank" in load_alone(checkpoint, environment).succeeded().stdout
