"""The Python library in one process."""

import gc
import json
import os
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import tpload
from support import devices
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.models import Llama
from support.programs import output_of
from support.resharding import data_ranges, flip_bit, reshard
from tpload import _native

NORM = "model.norm.weight"


@pytest.fixture
def llama(folder):
    write_hf(folder, Llama(tied=True))
    return Llama(tied=True).hf_tensors()


def test_load_gives_tensors_that_outlive_it(folder, llama):
    weights = tpload.load(folder, dtype=torch.float16, keep_fp32=["norm"], device="cpu")
    assert weights["lm_head.weight"] is weights["model.embed_tokens.weight"]
    assert weights.report["bytes_read"] == sum(tensor.nbytes for tensor in llama.values())
    with pytest.raises(KeyError, match=NORM):
        weights["model.nrom.weight"]
    tensors = {name: weights[name] for name in llama}
    del weights
    gc.collect()
    expected = {name: t.float() if name == NORM else t.half() for name, t in llama.items()}
    assert_ranks_hold([tensors], [expected])


def test_load_takes_every_kind_of_tensor(folder):
    stored = {
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "mask": torch.tensor([True, False]),
        "fp8": torch.arange(6.0).view(2, 3).to(torch.float8_e4m3fn),
    }
    write_safetensors(folder, stored)
    assert_ranks_hold([dict(tpload.load(folder, device="cpu"))], [stored])
    blanks = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    tpload.load_into(blanks, folder)
    assert_ranks_hold([blanks], [stored])


def test_plan_and_inspect_say_what_the_command_does(folder, llama):
    assert tpload.inspect(folder) == json.loads(run("inspect", folder, "--json").stdout)
    printed = run("plan", folder, "--tp", 2, "--pp", 2, "--dtype", "fp32", "--json").succeeded()
    assert tpload.plan(folder, tp=2, pp=2, dtype=torch.float32) == json.loads(printed.stdout)


def test_inspect_loads_neither_torch_nor_mpi(folder, llama):
    script = (
        "import sys, tpload; tpload.inspect(sys.argv[1]); print(open('/proc/self/maps').read())"
    )
    libraries = output_of(sys.executable, "-c", script, folder)
    assert "libtpload_core" in libraries
    assert "libtorch" not in libraries
    assert "libmpi" not in libraries


def test_options_name_every_option_of_the_command():
    keywords = set(tpload.Options.__annotations__) - {"adapters"}
    assert keywords == {name.replace("-", "_") for name in _native.REPEATABLE}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtyp": "fp16"}, TypeError, "did you mean 'dtype'"),
        ({"tp": [2]}, TypeError, "'tp' cannot be a list"),
        ({"tp": 1.5}, ValueError, "not a whole number"),
        ({"tp": 2}, ValueError, "needs 2 ranks"),
        ({"dtype": torch.int8}, ValueError, "int8"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"device": "mps"}, ValueError, "none of auto, cuda, cpu"),
        ({"group": "world"}, TypeError, "ProcessGroup"),
    ],
)
def test_wrong_arguments_raise_ordinary_exceptions(folder, llama, options, error, words):
    with pytest.raises(error, match=words):
        tpload.load(folder, **options)


def test_a_broken_checkpoint_names_its_file(folder, llama):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(tpload.Error, match=file.name) as caught:
        tpload.load(folder)
    assert not isinstance(caught.value, ValueError)


def test_too_old_a_torch_is_refused(folder, llama, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.1.0")
    with pytest.raises(tpload.Error, match=r"2\.11 or later.*torch 2\.1\.0"):
        tpload.load(folder)


def test_a_torch_without_cuda_leaves_the_gpu_unused(folder, llama):
    script = f"""import torch, tpload
torch.backends.cuda.is_built = lambda: False
weights = tpload.load({str(folder)!r})
print(weights[{NORM!r}].device, *weights.report["warnings"])"""
    output = output_of(
        sys.executable, "-c", script, environment=os.environ | devices.stand_in().environment
    )
    assert output.startswith("cpu ")
    assert "the GPU goes unused: this torch has no CUDA" in output


def test_ctrl_c_ends_a_load(folder, llama):
    phases = []

    def press(progress):
        phases.append(progress.phase)
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tpload.load(folder, on_progress=press)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert "load" not in phases
    assert NORM in tpload.load(folder, device="cpu")


def another_thread_ran_while_loading(checkpoint):
    """Python is told not to switch threads, so the other one runs only if the load lets it."""
    started, ticks, seen = threading.Event(), [], {}

    def watch(progress):
        if progress.phase == "open":
            started.set()
        seen[progress.phase] = len(ticks)

    def tick():
        started.wait()
        ticks.append(None)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        tpload.load(checkpoint, on_progress=watch, device="cpu")
    finally:
        sys.setswitchinterval(interval)
    return seen["load"] == 1


def test_other_threads_run_during_a_load(folder):
    write_safetensors(folder, {str(i): torch.ones(4) for i in range(5000)})
    # On a busy machine, a load may be over before the other thread gets a core.
    assert any(another_thread_ran_while_loading(folder) for _ in range(20))


def test_load_into_swaps_weights_in_place(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3)).half()
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    for version in range(2):
        stored = {n: torch.randn(t.shape) * 9 for n, t in model.state_dict().items()}
        stored["1.num_batches_tracked"] = torch.tensor(version + 4)
        loss = (model[0].weight ** 2).sum()
        tpload.load_into(model, write_safetensors(tmp_path / str(version), stored))
        for name, tensor in model.state_dict().items():
            assert_same_bits(tensor, stored[name].to(tensor.dtype), name)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert model[0].weight.dtype == torch.float16
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]


def test_load_into_needs_no_memory_beyond_the_staging(folder):
    def peak_bytes():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    write_safetensors(folder, {"wide": torch.ones(4096, 8192, dtype=torch.float16)})
    tensors = {"wide": torch.full((4096, 8192), 2.0)}
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this kernel cannot reset a process's peak memory")
    before = peak_bytes()
    tpload.load_into(tensors, folder, staging="8MiB")
    assert peak_bytes() - before < 16 << 20
    assert tensors["wide"].eq(1).all()


def test_load_into_lists_all_that_does_not_fit(folder):
    write_safetensors(folder, {name: torch.ones(2) for name in ("good", "wide", "spare", "same")})
    tensors = {"good": torch.zeros(2), "absent": torch.zeros(2)}
    wrong = {"wide": torch.zeros(3), "same": torch.zeros(1).expand(2)}
    listed = r"(?s)missing.*absent.*unexpected.*spare.*'wide' is \[3\].*'same'.*share memory"
    with pytest.raises(ValueError, match=listed):
        tpload.load_into(tensors | wrong, folder, strict=False)
    assert not tensors["good"].any()

    filled = tpload.load_into(tensors, folder, strict=False)
    assert (filled.missing, sorted(filled.unexpected)) == (["absent"], ["same", "spare", "wide"])
    assert tensors["good"].all()
    assert not tensors["absent"].any()


def test_a_computed_buffer_excuses_only_its_own_stored_tensor(folder):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 2, bias=False)})
    model.base_model_prefix = "base"
    model.register_buffer("scale", torch.ones(2), persistent=False)
    stored = {name: torch.ones(2) for name in ("scale", "base.scale", "layer.scale")}
    write_safetensors(folder, stored | {"layer.weight": torch.ones(2, 2)})
    with pytest.raises(ValueError, match=r"(?s)unexpected.*layer\.scale"):
        tpload.load_into(model, folder)
    assert tpload.load_into(model, folder, strict=False).unexpected == ["layer.scale"]


def test_hundreds_of_misfits_are_told_by_kind(folder):
    names = [f"layers.{layer}.{kind}.weight" for layer in range(100) for kind in ["up", "down"]]
    write_safetensors(folder, {name: torch.ones(2) for name in names})
    wrong = {name.replace("down", "out"): torch.zeros(3) for name in names}
    with pytest.raises(ValueError, match="does not fit") as caught:
        tpload.load_into(wrong, folder)
    _, missing, unexpected, misshapen, _ = str(caught.value).splitlines()
    assert missing.endswith("layers.0.out.weight (and 99 like it)")
    assert unexpected.endswith(".down.weight (and 99 like it)")
    assert re.search(r"layers.0.up.weight' is \[3\].*and 99 like it", misshapen)


def test_load_into_verifies_what_it_takes_and_no_more(folder, llama, tmp_path):
    (file,) = reshard(folder, tmp_path / "saved").glob("*.safetensors")
    flip_bit(file, data_ranges(file)[NORM][0])
    name = "model.layers.0.mlp.up_proj.weight"
    rows, columns = llama[name].shape
    transposed = torch.zeros(columns, 2 * rows).t()[::2]
    tpload.load_into({name: transposed}, file.parent, strict=False, verify=True)
    assert_same_bits(transposed.contiguous(), llama[name].float(), name)
    with pytest.raises(tpload.Error, match=f"{NORM}' does not have its recorded digest"):
        tpload.load_into({NORM: llama[NORM].clone()}, file.parent, strict=False, verify=True)


@pytest.mark.parametrize("source", ["whole", "without weights", "gone"])
def test_save_takes_changed_values_whatever_became_of_the_source(folder, llama, tmp_path, source):
    saved = reshard(folder, tmp_path / "saved")
    weights = tpload.load(saved, device="cpu")
    weights[NORM].fill_(3)
    if source == "gone":
        shutil.rmtree(saved)
    elif source == "without weights":
        next(saved.glob("*.safetensors")).unlink()
    tpload.save(weights, tmp_path / "again")
    again = tpload.load(tmp_path / "again", device="cpu", verify=True)
    assert_same_bits(again[NORM], torch.full_like(llama[NORM], 3), NORM)


def test_a_tie_that_is_stored_twice_must_agree(tmp_path):
    tied = dict.fromkeys("ab", torch.zeros(1 << 17))
    stored = {"a": torch.arange(1 << 17).float(), "b": torch.arange(1 << 17).float()}
    tpload.load_into(tied, write_safetensors(tmp_path / "equal", stored), staging="1MiB")
    assert torch.equal(tied["b"], stored["b"])
    stored["b"][-1] = 0
    with pytest.raises(ValueError, match="stored with different values"):
        tpload.load_into(tied, write_safetensors(tmp_path / "apart", stored), staging="1MiB")


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}], ids=["plain", "mapped"])
def test_a_module_with_two_names_must_be_stored_alike(tmp_path, device_map):
    def load(folder, second):
        stored = {"a.weight": torch.ones(2, 2), "b.weight": second}
        path = write_safetensors(tmp_path / folder, stored)
        tpload.load_into(model, path, device="cpu", device_map=device_map)

    model = torch.nn.ModuleDict(dict.fromkeys("ab", torch.nn.Linear(2, 2, False, device="meta")))
    with pytest.raises(ValueError, match=r"'b\.weight' and 'a\.weight'.*different values"):
        load("apart", torch.zeros(2, 2))
    assert model.a.weight.is_meta
    load("equal", torch.ones(2, 2))
    assert model.a.weight.all()


def test_save_writes_present_values_and_keeps_what_is_there(folder, llama, tmp_path):
    weights = tpload.load(folder, device="cpu")
    tpload.save(weights, tmp_path / "saved")
    weights[NORM].mul_(2)
    with pytest.raises(tpload.Error, match="saved"):
        tpload.save(weights, tmp_path / "saved")
    assert torch.equal(tpload.load(tmp_path / "saved", device="cpu")[NORM], llama[NORM])
    tpload.save(weights, tmp_path / "saved", force=True)
    assert torch.equal(tpload.load(tmp_path / "saved", device="cpu")[NORM], llama[NORM] * 2)


def test_save_finds_the_source_from_another_working_folder(folder, llama, tmp_path, monkeypatch):
    (folder / "tokenizer.json").write_text("{}")
    monkeypatch.chdir(folder.parent)
    weights = tpload.load(folder.name, device="cpu")
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="holds the source"):
        tpload.save(weights, folder, force=True)
    tpload.save(weights, tmp_path / "saved")
    assert (tmp_path / "saved" / "tokenizer.json").read_text() == "{}"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU on this machine")
def test_tensors_on_a_gpu(folder, llama, tmp_path):
    weights = tpload.load(folder, device="cuda:0")
    assert weights[NORM].device == torch.device("cuda", 0)
    tpload.save(weights, tmp_path / "saved")
    blanks = {name: torch.zeros_like(t, device="cuda:0") for name, t in llama.items()}
    tpload.load_into(blanks, tmp_path / "saved")
    assert_ranks_hold([{name: tensor.cpu() for name, tensor in blanks.items()}], [llama])
