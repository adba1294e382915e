"""A worker with which vLLM's CUDA wheel generates on a CPU, whose kernels that wheel lacks.

Its attention is causal, with no window and no sinks.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.ops._C.gelu_new = None  # GPT-2 looks it up, and then runs without it.

from vllm import _cpu_ops  # noqa: E402
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

# A cache is [block, head, place in the block, channel].


def remember(key, value, key_cache, value_cache, slots, *_, **__):
    for token, slot in enumerate(slots[: len(key)].tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[token]
            value_cache[block, :, place] = value[token]


def recall(cache, blocks, length):
    return torch.cat(cache[blocks[: -(-length // cache.shape[2])].long()].unbind(), 1)[:, :length]


def attention(*, query, key_cache, value_cache, output, scale, **batch):
    edges = batch["query_start_loc"].tolist()
    for i, length in enumerate(batch["seq_lens"].tolist()):
        new = slice(edges[i], edges[i + 1])
        count = new.stop - new.start
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        past = [recall(each, batch["block_table"][i], length) for each in (key_cache, value_cache)]
        by_head = scaled_dot_product_attention(
            query[new].movedim(1, 0), *past, mask, scale=scale, enable_gqa=True
        )
        output[new] = by_head.movedim(0, 1)


_cpu_ops.cpu_attn_reshape_and_cache = remember
_cpu_ops.cpu_attention_with_kv_cache = attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None


class PlainWorker(CPUWorker):
    def addresses(self):
        return {name: each.data_ptr() for name, each in self.get_model().named_parameters()}
