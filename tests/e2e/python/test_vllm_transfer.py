"""A two-rank FSDP2 trainer updates a real vLLM engine after each step."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpload
from support.engine_models import write_runnable
from support.engine_process import EngineError, ask, require_engine
from support.gloo import on_gloo_ranks

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(torch.cuda.is_available(), reason="this engine runs on a CPU"),
]

PROMPTS = [[5, 17, 9, 33, 8], [40, 3, 21]]  # As in in_vllm/tokens.py.
STEPS = 3


def greedy(model, prompt):
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(4):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    model.reshard()
    return tokens[len(prompt) :]


def start_trainer(folder, joint):
    model = tpload.from_pretrained(folder, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (2,))
    for block in [*model.model.layers, model]:
        fully_shard(block, mesh=mesh)
    rank, size = dist.get_rank(), joint["world_size"]
    store = dist.TCPStore(joint["master_address"], joint["master_port"], size, rank == 0)
    return model, dist.ProcessGroup(store, rank, size)


def train(folder, joint):
    model, group = start_trainer(folder, joint)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-2)
    torch.manual_seed(dist.get_rank())
    expected, reuses = [], []
    for _ in range(STEPS):
        batch = torch.randint(100, (2, 16))
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        reuses.append(tpload.transfer(model, None, group=group)["reused_schedule"])
        expected.append([greedy(model, prompt) for prompt in PROMPTS])
    (folder / f"expected.{dist.get_rank()}").write_text(json.dumps([expected, reuses]))


def send_all_but_one(folder, joint):
    model, group = start_trainer(folder, joint)
    state = model.state_dict()
    del state["model.layers.1.self_attn.k_proj.weight"]
    with pytest.raises(tpload.Error, match=r"(?s)no rank holds .*k_proj.*No target was written"):
        tpload.transfer(state, None, group=group)


def with_trainer(trainer, folder, tp, reload_mode):
    require_engine("vllm")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joint = {"master_address": "127.0.0.1", "master_port": probe.getsockname()[1]}
    joint |= {"rank_offset": 2, "world_size": 2 + tp}
    request = {"folder": folder, "tp": tp, "reload_mode": reload_mode, "joint_group": joint}
    with ThreadPoolExecutor() as threads:
        served = threads.submit(ask, "vllm", "updates", **request, updates=STEPS)
        on_gloo_ranks(2, trainer, folder, joint, deadline=600)
    return served.result()[0][0]


@pytest.mark.parametrize(("tp", "reload_mode"), [(2, "direct"), (1, "layerwise")])
def test_the_engine_generates_the_trainers_tokens(tp, reload_mode, folder):
    before, *after = with_trainer(train, write_runnable("qwen3", folder), tp, reload_mode)
    expected, reuses = json.loads((folder / "expected.0").read_text())
    assert after == expected
    assert len({json.dumps(each) for each in [before, *after]}) == 1 + STEPS
    assert reuses == [False, True, True]


def test_a_tensor_that_nobody_sends_fails_both_jobs(folder):
    with pytest.raises(EngineError, match=r"no rank holds .*k_proj"):
        with_trainer(send_all_but_one, write_runnable("qwen3", folder), 1, "direct")
