"""Every family's linear layers, under the names that transformers gives them in memory."""

import pytest

import tpload
from support.adapters import merged_by_peft, save_adapter, tensors_of
from support.bits import assert_ranks_hold
from support.families import FAMILIES, model_class, saved_model

pytest.importorskip("peft", reason="peft is not installed")


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_merges_as_in_peft(family, tmp_path, tmp_path_factory):
    folder, kind = saved_model(family, tmp_path_factory.getbasetemp()).folder, model_class(family)
    model = kind.from_pretrained(folder)
    # Beside stacked experts, peft turns an MLP's names into target_parameters, which is refused.
    has_experts = any(".experts." in name for name in model.state_dict())
    linear = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and module is not model.get_output_embeddings()
        and not (has_experts and ".mlp." in name)
    ]
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=linear, r=3)
    merged = tpload.from_pretrained(folder, model_class=kind, adapters=adapter)
    expected = merged_by_peft(kind.from_pretrained(folder), adapter)
    assert_ranks_hold([tensors_of(merged)], [tensors_of(expected)])
