"""How tensor parallelism divides each tensor of a model, in memory and then as it is stored."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from tpload._excerpts import Dims, Excerpt


class Section(NamedTuple):
    length: int
    role: str
    """"vocabulary", "attention", "expert", "shared" or "other"."""
    unit: int = 1
    """Rows that must stay together."""


class Split(NamedTuple):
    axis: int
    sections: tuple[Section, ...]


NOT_UNDERSTOOD = Split(-1, ())

_WHOLE_STYLES = re.compile(r"replicate.*|mla_kv_a_proj|local_params|all_reduce|sequence_parallel")
_BLOCKS = (
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("fc1",), "fc2"),
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
)
"""The usual names of linear layers that widen, and of the one that narrows again."""


def wildcarded(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def declares_plan(model: Any) -> bool:
    return any(".*." in name for name in model.tp_plan or {})


def is_stack_of_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.ndim == 3


def is_list_of_experts(name: str, module: nn.Module) -> bool:
    return name.endswith(".experts") and isinstance(module, nn.ModuleList)


def splits_in_memory(model: Any) -> dict[str, Split]:
    """Without the tensors that every rank holds whole."""
    modules = dict(model.named_modules(remove_duplicate=False))
    plan = dict(model.tp_plan or {})
    roles = dict(_roles(modules))
    styles = dict(_usual_styles(modules, roles, declares_plan(model)))
    vocabulary = (model.get_input_embeddings(), model.get_output_embeddings())
    splits = {}
    for path, module in modules.items():
        parent = path.rpartition(".")[0]
        for leaf, tensor in module.named_parameters(recurse=False):
            name, shape = f"{path}.{leaf}".lstrip("."), tuple(map(int, tensor.shape))
            style = plan.get(wildcarded(name)) or plan.get(wildcarded(path)) or styles.get(path)
            split = None
            if is_stack_of_experts(module):
                split = _of_stacked_experts(module, leaf, shape)
            elif any(module is each for each in vocabulary) and leaf in ("weight", "bias"):
                split = Split(0, (Section(shape[0], "vocabulary"),))
            elif style and not _WHOLE_STYLES.fullmatch(style):
                role = roles.get(parent) or roles.get(path, "other")
                split = _by_style(style, name, shape, role, modules[parent])
            if split:
                splits[name] = split
    return splits


def _roles(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str]]:
    for path, module in modules.items():
        if "Attention" in type(module).__name__:
            yield path, "attention"
        elif is_stack_of_experts(module) or is_list_of_experts(path, module):
            holder = path.rpartition(".")[0]
            for name, _ in modules[holder].named_children():
                if "shared" in name:
                    yield f"{holder}.{name}", "shared"
            for name, _ in module.named_children():
                yield f"{path}.{name}", "expert"


def _usual_styles(
    modules: dict[str, nn.Module], roles: dict[str, str], has_plan: bool
) -> Iterator[tuple[str, str]]:
    """A plan leaves out experts, shared ones too, and a model may have none at all."""
    for path, module in modules.items():
        if has_plan and roles.get(path) not in ("expert", "shared"):
            continue
        # A parameter of the block's own may combine heads or channels in any way.
        if next(module.parameters(recurse=False), None) is not None:
            continue
        linear = {name for name, each in module.named_children() if isinstance(each, nn.Linear)}
        for widening, narrowing in _BLOCKS:
            if linear == {*widening, narrowing}:
                yield from ((f"{path}.{name}", "colwise_gather_output") for name in widening)
                yield f"{path}.{narrowing}", "rowwise"


def _by_style(style: str, name: str, shape: Dims, role: str, parent: Any) -> Split | None:
    form = re.fullmatch(r"(packed_|unit_|embedding_)?(col|row)wise(_\w+)?", style)
    if form is None or not shape:
        return NOT_UNDERSTOOD
    kind, is_by_column, is_gathered = form[1], form[2] == "col", form[3] is not None
    if name.endswith(".bias") and not is_by_column:
        return None
    axis = max(len(shape) - 2, 0) if is_by_column != (kind == "embedding_") else len(shape) - 1
    lengths = [shape[axis]]
    # transformers cuts a fused weight anywhere and gathers the output; engines cut each part.
    if kind == "packed_" or (is_gathered and ".gate_up_proj." in name):
        lengths = [shape[axis] // 2] * 2
    elif is_gathered and ".qkv_proj." in name and hasattr(parent, "o_proj"):
        query = int(parent.o_proj.in_features)
        lengths = [query, *[(shape[axis] - query) // 2] * 2]
    return Split(axis, tuple(Section(length, role) for length in lengths))


def _of_stacked_experts(module: Any, leaf: str, shape: Dims) -> Split | None:
    narrow_axis = 1 if getattr(module, "is_transposed", False) else 2
    width = int(module.down_proj.shape[narrow_axis])
    if leaf == "down_proj":
        return Split(narrow_axis, (Section(width, "expert"),))
    if leaf == "down_proj_bias":
        return None
    axis = 1 if len(shape) == 2 else 3 - narrow_axis
    leaf = leaf.removesuffix("_bias")
    if leaf in ("gate_proj", "up_proj") and shape[axis] == width:
        return Split(axis, (Section(width, "expert"),))
    if leaf != "gate_up_proj" or shape[axis] != 2 * width:
        return NOT_UNDERSTOOD
    if getattr(module, "is_concatenated", True):
        return Split(axis, (Section(width, "expert"),) * 2)
    return Split(axis, (Section(2 * width, "expert", 2),))


def split_as_stored(
    shape: Dims, excerpts: Sequence[Excerpt], splits: Sequence[Split | None]
) -> Split | None:
    """`splits` are those of the excerpts' sources."""
    if not any(splits):
        return None
    placed: dict[int, Section] = {}
    axes = set()
    for excerpt, split in zip(excerpts, splits, strict=True):
        if split is None or split.axis not in excerpt.axes:
            return NOT_UNDERSTOOD
        axis = excerpt.axes.index(split.axis)
        axes.add(axis)
        start, wanted = 0, excerpt.first[split.axis]
        for section in split.sections:
            if 0 <= start - wanted <= excerpt.shape[axis] - section.length:
                placed[excerpt.at[axis] + start - wanted] = section
            start += section.length
        if excerpt.steps[axis] != 1:
            return NOT_UNDERSTOOD
    sections = tuple(placed[at] for at in sorted(placed))
    if len(axes) > 1 or sum(each.length for each in sections) != shape[axis]:
        return NOT_UNDERSTOOD
    return Split(axis, sections)
