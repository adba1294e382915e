"""Live tensors from one mesh to another, on real gloo ranks."""

import gc
import itertools
import os
import random
import signal
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tpload
from support.bits import assert_ranks_hold, assert_same_bits, byte_count
from support.checkpoints import write_hf, write_meta
from support.gloo import on_gloo_ranks
from support.models import Llama
from support.reference import slices
from support.tiny_families import tiny_model

pytestmark = pytest.mark.filterwarnings("error::tpload.LoadWarning")

MODEL = Llama()
UNTOUCHED = "\nNo target was written to$"
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def blanks_like(tensors, **changes):
    return {name: torch.full_like(tensor, 7, **changes) for name, tensor in tensors.items()}


def assert_equal(actual, expected):
    assert_ranks_hold([dict(actual)], [expected])


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def random_mesh(chance):
    ranks = sorted(chance.sample(range(4), chance.randint(1, 4)))
    shape = (2, 2) if len(ranks) == 4 and chance.random() < 0.6 else (len(ranks),)
    return DeviceMesh("cpu", torch.tensor(ranks).view(shape), _init_backend=False)


def random_placements(chance, mesh, whole):
    choices = [Replicate(), *map(Shard, range(whole.ndim))]
    if mesh.ndim == 2 and whole.ndim and whole.shape[0] % 4 == 0 and chance.random() < 0.5:
        return [_StridedShard(0, split_factor=2), Shard(0)]  # FSDP2 over tensor parallelism.
    return [chance.choice(choices) for _ in range(mesh.ndim)]


def with_other_strides(dtensor):
    local = dtensor._local_tensor
    dtensor._local_tensor = local.mT.contiguous().mT if local.ndim > 1 else local
    return dtensor


def on_random_meshes(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        torch.manual_seed(seed)
        meshes = random_mesh(chance), random_mesh(chance)
        source, target, expected = {}, {}, {}
        for name in "abcdef":
            extents = [1, 3, 8, 20, 500] if name == "a" else [1, 2, 3, 8, 20]
            whole = torch.randn(chance.choices(extents, k=chance.randint(0, 2 + (name != "a"))))
            whole, dtype = whole.to(chance.choice(FLOATS)), chance.choice(FLOATS)
            held, wanted = (random_placements(chance, mesh, whole) for mesh in meshes)
            source[name] = spread(whole.clone(), meshes[0], *held)
            target[name] = spread(torch.full_like(whole, 7, dtype=dtype), meshes[1], *wanted)
            expected[name] = spread(whole.to(dtype), meshes[1], *wanted).to_local()
            for side in (source, target):
                if chance.random() < 0.3:
                    with_other_strides(side[name])
        before = {name: each.to_local().clone() for name, each in source.items()}
        holds, wants = (mesh.get_coordinate() is not None for mesh in meshes)
        options = {"staging": chance.choice(["1MiB", "256MiB"]), "verify": chance.random() < 0.3}
        tpload.transfer(source if holds else None, target if wants else None, **options)
        for name in source:
            assert_same_bits(source[name].to_local(), before[name], f"seed {seed}: source {name}")
            if wants:
                assert_same_bits(target[name].to_local(), expected[name], f"seed {seed}: {name}")


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_random_pairs_of_meshes(seeds):
    on_gloo_ranks(4, on_random_meshes, seeds)


def from_loaded(folder):
    rank, first = dist.get_rank(), dist.new_group([0, 1])
    source = tpload.load(folder, group=first, device="cpu") if rank < 2 else None
    expected = slices(MODEL.hf_tensors(), MODEL, 3, dtype=torch.float16)[rank - 1]
    target = blanks_like(expected) if rank >= 1 else None
    report = tpload.transfer(source, target, verify=rank == 3)
    assert (report["bytes_read"], report["transport"]) == (byte_count(MODEL.hf_tensors()), "gloo")
    assert [each["bytes_sent"] > 0 for each in report["ranks"]] == [True, True, False, False]
    assert "verify" in report["phases"]
    if target:
        assert_equal(target, expected)


def test_what_load_returned_goes_to_plain_slices_at_another_tp(folder):
    on_gloo_ranks(4, from_loaded, write_hf(folder, MODEL))


def into_another_layout(folder):
    def as_transformers_holds(name, whole):
        """Its own conversion script reorders the rows of Q and K so."""
        if ".wq." not in name and ".wk." not in name:
            return whole
        return whole.unflatten(0, (-1, MODEL.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    pairs = zip(MODEL.hf_tensors(), MODEL.meta_tensors().items(), strict=True)
    whole = {name: as_transformers_holds(*meta) for name, meta in pairs}
    source = tpload.load(folder, device="cpu")
    for verify in (False, True):
        target = blanks_like(whole)
        tpload.transfer(source, target, layout="hf", verify=verify)
        assert_equal(target, whole)


def test_layouts_work_as_from_a_file(folder):
    on_gloo_ranks(2, into_another_layout, write_meta(folder, MODEL, 1))


def from_replicas():
    whole = {f"w{number}": torch.full((1024, 1024), float(number)) for number in range(12)}
    target = blanks_like(whole) if dist.get_rank() == 3 else None
    report = tpload.transfer(None if target else whole, target)
    sent = [each["bytes_sent"] for each in report["ranks"]]
    assert sent == [byte_count(whole) // 3] * 3 + [0]
    if target:
        assert_equal(target, whole)


def test_replicas_share_the_sending():
    on_gloo_ranks(4, from_replicas)


def from_holders_that_overlap():
    whole = torch.arange(60.0).view(6, 10)
    pair = DeviceMesh("cpu", [0, 1], _init_backend=False)
    source = spread(whole, pair, Shard(1)) if dist.get_rank() < 2 else whole.clone()
    target = blanks_like({"w": whole})
    tpload.transfer({"w": source}, target, verify=True)
    assert_equal(target, {"w": whole})


def test_holders_may_overlap():
    on_gloo_ranks(3, from_holders_that_overlap)


def again_and_again():
    mesh = DeviceMesh("cpu", [0, 1], _init_backend=False)
    made, gloo = [], dist.ProcessGroupGloo
    dist.ProcessGroupGloo = lambda *arguments: made.append(1) or gloo(*arguments)

    def step(number, shape=(8, 6), **options):
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(number))
        source, target = spread(whole, mesh, Shard(0)), spread(torch.zeros(shape), mesh, Shard(1))
        report = tpload.transfer({"w": source}, {"w": target}, **options)
        assert_same_bits(target.to_local(), whole.chunk(2, 1)[dist.get_rank()], f"step {number}")
        held = [weakref.ref(source), weakref.ref(target)]
        del source, target
        gc.collect()
        assert [each() for each in held] == [None, None]
        return report["reused_schedule"]

    assert [step(0), step(1), step(2, (4, 6)), step(3), step(4, verify=True)] == [0, 1, 0, 1, 0]
    assert len(made) == 1
    if dist.get_rank() == 1:
        tpload.disconnect()
    assert [step(5), step(6)] == [False, True]
    assert len(made) == 2


def test_a_repeated_call_reuses_its_schedule_and_connections():
    on_gloo_ranks(2, again_and_again)


def between_models(model, build):
    source, target = (model, None) if dist.get_rank() == 0 else (None, build())
    for _ in range(2):
        tpload.transfer(source, target)
    if target is not None:
        assert_equal(target.state_dict(), {n: t.half() for n, t in model.state_dict().items()})
        is_tied = target.lm_head.weight is target.model.embed_tokens.weight
        assert is_tied == model.config.tie_word_embeddings


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "device"), [("gemma2", "meta"), ("qwen3_moe", "cpu")])
def test_from_a_transformers_model_to_another(family, device):
    model = tiny_model(family)

    def build():
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float16)

    on_gloo_ranks(2, between_models, model, build)


def with_a_tie():
    shared = torch.arange(12.0).view(3, 4)
    own = torch.zeros(3, 4)
    tied = {"embedding": own, "head": own}
    for source in [{"embedding": shared, "head": shared}, {"head": shared + 1}]:
        tpload.transfer(source if dist.get_rank() == 0 else None, tied)
        assert_same_bits(own, source["head"], "the tie")
    with pytest.raises(tpload.RequestError, match="two in the source"):
        tpload.transfer({"embedding": shared, "head": shared + 1}, tied)


def test_a_tie_is_never_left_stale():
    on_gloo_ranks(2, with_a_tie)


def refusals():
    rank, whole = dist.get_rank(), torch.arange(24.0).view(6, 4)
    mesh = DeviceMesh("cpu", [0, 1, 2], _init_backend=False)
    target = blanks_like({"w": whole, "b": whole[0]})
    sound = {"w": spread(whole, mesh, Shard(0)), "b": whole[0]}
    for source, options, words in [
        (sound if rank != 1 else None, {}, r"no rank holds w\[2:4, 0:4\]"),
        ({"w": sound["w"]}, {}, "missing from the source: b"),
        (sound | {"extra": whole}, {}, "unexpected in the source: extra"),
        (sound | {"b": whole[0, :3]}, {}, r"'b' is \[4\] here, and \[3\] in the source"),
        (sound | {"w": whole + rank}, {}, "'w' differs between rank 0.* and rank 1"),
        (sound | {"w": whole[rank:]}, {}, "pass slices as DTensors"),
        (sound | {"b": target["w"][5]} if rank == 2 else sound, {}, "shares memory"),
        (sound | {"b": whole[0].to("meta")}, {}, "meta device"),
        (sound, {"overlay": "other"} if rank == 1 else {}, "not for a transfer"),
        (sound, {"layout": ["hf", "hf", "vllm"][rank]}, "give every target the same"),
        (None, {}, "no rank holds anything"),
    ]:
        with pytest.raises(tpload.RequestError, match=f"(?s){words}.*{UNTOUCHED}"):
            tpload.transfer(source, target, **options)
        assert_equal(target, blanks_like(target))
    with pytest.raises(tpload.RequestError, match="no rank wants anything"):
        tpload.transfer(sound, None)
    with pytest.raises(TypeError if rank == 0 else tpload.Error, match="is no source"):
        tpload.transfer([] if rank == 0 else sound, target)

    # A hole that nobody wants is no fault.
    ends = DeviceMesh("cpu", [0, 1, 2], _init_backend=False)
    part = spread(torch.zeros(6, 4), ends, Shard(0))
    tpload.transfer(*([{"w": sound["w"]}, {"w": part}] if rank != 1 else [None, None]))
    assert rank == 1 or torch.equal(part.to_local(), sound["w"].to_local())
    with pytest.warns(tpload.LoadWarning, match="missing from the source, and left alone: b"):
        tpload.transfer({"w": sound["w"]}, target, strict=False)
    assert_same_bits(target["w"], whole, "w")


def test_what_is_refused_leaves_the_target_untouched():
    on_gloo_ranks(3, refusals)


def with_an_overflow():
    source = {"w": torch.full((4,), 1e9)} if dist.get_rank() == 0 else None
    target = None if source else {"w": torch.zeros(4).half()}
    with pytest.raises(tpload.Error, match=r"(?s)infinite.*may be partly written"):
        tpload.transfer(source, target)
    tpload.transfer(source, target, allow_overflow=True)
    assert source or target["w"].isinf().all()


def test_a_failure_on_the_way_says_so_and_the_next_call_works():
    on_gloo_ranks(2, with_an_overflow)


def with_a_damaged_target():
    source = {"w": torch.ones(64, 64)} if dist.get_rank() == 0 else None
    target = None if source else {"w": torch.zeros(64, 64)}

    def damage(progress):
        if target and progress.phase == "verify":
            target["w"][3, 3] = 2

    with pytest.raises(tpload.Error, match="'w' in the memory of rank 1 is not what was read"):
        tpload.transfer(source, target, verify=True, on_progress=damage)


def test_verify_compares_both_sides():
    on_gloo_ranks(2, with_a_damaged_target)


def with_a_lost_rank(fault, phase, words):
    rank = dist.get_rank()
    whole = torch.ones(600, 4096)
    source = {"w": spread(whole, DeviceMesh("cpu", [0, 1], _init_backend=False), Shard(0))}

    def fail(progress):
        if rank == 1 and progress.phase == phase:
            if fault == "stalls":
                signal.pause()
            os._exit(0)

    # A first target imports much, which a busy machine does not do within the short timeout.
    tpload.transfer({"w": whole[0]}, {"w": torch.zeros_like(whole[0])} if rank == 2 else None)
    if rank == 1:  # It is gone for good, once the others have had the time to notice.
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.alarm(12)
    target = {"w": torch.zeros_like(whole)} if rank == 2 else None
    with pytest.raises(tpload.Error, match=words):
        tpload.transfer(source if rank < 2 else None, target, timeout=2, on_progress=fail)
    assert source["w"].to_local().eq(1).all()
    os._exit(0)  # There is nobody left to end the group with.


@pytest.mark.parametrize(
    ("fault", "phase", "words"),
    [
        ("dies", "plan", "(?s)rank 1.*" + UNTOUCHED),
        ("dies", "load", "may be partly written"),
        pytest.param("stalls", "load", "(?s)rank 1.*may be partly written", marks=pytest.mark.long),
    ],
)
def test_a_lost_rank(fault, phase, words):
    on_gloo_ranks(3, with_a_lost_rank, fault, phase, words)


def with_one_failed_send():
    sends = itertools.count()

    class Gloo(dist.ProcessGroupGloo):
        def send(self, *arguments):
            if next(sends) == 0:
                time.sleep(0.2)  # Meanwhile the next rounds queue up behind this one.
                raise RuntimeError("[pair.cc:1] Connection reset by peer. More advice.")
            return super().send(*arguments)

    dist.ProcessGroupGloo = Gloo
    source = {"w": torch.ones(600, 4096)} if dist.get_rank() == 0 else None
    target = None if source else {"w": torch.zeros(600, 4096)}
    words = r"rank 0 .*: the connection with rank 1 failed: Connection reset by peer; check"
    with pytest.raises(tpload.Error, match=words):
        tpload.transfer(source, target, staging="1MiB")
    assert next(sends) == (1 if source else 0)


def test_a_failed_send_names_the_peer_and_no_later_one_takes_its_place():
    on_gloo_ranks(2, with_one_failed_send)


def within_staging():
    mesh = DeviceMesh("cpu", [0, 1], _init_backend=False)

    def dtensor(shape, axis):
        local = torch.ones(shape)
        return torch.distributed.tensor.DTensor.from_local(local, mesh, [Shard(axis)])

    def peak():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10

    tpload.transfer({"w": dtensor((1, 2), 0)}, {"w": dtensor((2, 1), 1)})
    source, target = {"w": dtensor((4096, 8192), 0)}, {"w": dtensor((8192, 4096), 1)}
    before = peak()
    tpload.transfer(source, target, staging="16MiB")
    assert peak() - before < 16 << 20


def test_no_whole_tensor_is_built():
    on_gloo_ranks(2, within_staging)
