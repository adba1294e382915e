"""What each rank must hold, by plain torch slicing."""

import torch

# By the end of a tensor's name: what is dealt among the ranks, and along which axis.
SPLITS = {
    ("embed_tokens.weight", "lm_head.weight"): ("vocabulary", 0),
    ("tok_embeddings.weight", "output.weight", "wte.weight"): ("vocabulary", 0),
    ("q_proj.weight", "wq.weight"): ("query heads", 0),
    ("k_proj.weight", "v_proj.weight", "wk.weight", "wv.weight"): ("kv heads", 0),
    ("o_proj.weight", "wo.weight"): ("query heads", 1),
    ("gate_proj.weight", "up_proj.weight", "w1.weight", "w3.weight"): ("features", 0),
    ("down_proj.weight", "w2.weight"): ("features", 1),
    # GPT-2 stores its weights as [in, out].
    ("c_attn.weight", "c_attn.bias"): ("fused heads", -1),
    ("attn.c_proj.weight",): ("query heads", 0),
    ("c_fc.weight", "c_fc.bias"): ("features", -1),
    ("mlp.c_proj.weight",): ("features", 0),
}
WHOLE = (
    *("norm.weight", "wpe.weight", "c_proj.bias"),
    *(f"{norm}.{kind}" for norm in ("ln_1", "ln_2", "ln_f") for kind in ("weight", "bias")),
)


def heads_of_rank(heads, kv_heads, rank, tp):
    """The numbers of the rank's query heads, and of its KV heads."""
    groups = torch.arange(heads).reshape(kv_heads, -1)
    if tp <= kv_heads:
        kv = torch.arange(kv_heads).tensor_split(tp)[rank]
        return groups[kv].flatten(), kv
    sharers = tp // kv_heads
    group = rank // sharers
    return groups[group].tensor_split(sharers)[rank % sharers], torch.tensor([group])


def slice_tensor(name, whole, model, rank, tp):
    if name.endswith(WHOLE):
        return whole
    [(dealt, axis)] = [split for endings, split in SPLITS.items() if name.endswith(endings)]
    queries, kv = heads_of_rank(model.heads, model.kv_heads, rank, tp)

    def take_heads(tensor, numbers, count):
        heads = tensor.chunk(count, axis)
        return torch.cat([heads[number] for number in numbers], axis)

    match dealt:
        case "vocabulary":
            padding = whole.new_zeros(-len(whole) % tp, *whole.shape[1:])
            return torch.cat([whole, padding]).chunk(tp)[rank]
        case "features":
            return whole.tensor_split(tp, axis)[rank]
        case "query heads":
            return take_heads(whole, queries, model.heads)
        case "kv heads":
            return take_heads(whole, kv, model.kv_heads)
        case "fused heads":
            sections = whole.chunk(3, axis)
            return torch.cat([take_heads(part, queries, model.heads) for part in sections], axis)


def slices(tensors, model, tp, dp=1, dtype=None):
    """For each rank in order, its tensors by name. `model` gives `heads` and `kv_heads`."""
    return [
        {
            name: slice_tensor(name, whole.to(dtype or whole.dtype), model, rank, tp)
            for name, whole in tensors.items()
        }
        for rank in range(tp)
    ] * dp
