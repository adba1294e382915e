"""How the installed transformers turns stored tensors into a model's, as boxes where it can be."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from tpload import _excerpts
from tpload._errors import RequestError
from tpload._excerpts import Dims, NotBoxesError
from tpload._recording import Recorded, stored_tensor
from tpload._slots import Assembly, Stored, is_cast_on_the_way

ChooseDType: TypeAlias = Callable[[Stored, str, Any], torch.dtype]
"""What a stored tensor is cast to, given its name in the model and its converter, if any."""


class Input(NamedTuple):
    source: int
    stored: Stored
    pattern: str | None
    dtype: torch.dtype


@dataclass
class Recipe:
    """One run of a converter, or a tensor that is at most renamed."""

    name: str
    """The first of the tensors that it makes."""
    converter: Any
    inputs: list[Input] = field(default_factory=list)

    def outputs(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [self.name]
        return [self.name.replace(patterns[0], each) for each in patterns]

    def run(self, model: Any, take: Callable[[Input], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.name: take(self.inputs[0])}
        converter = copy.deepcopy(self.converter)
        for each in self.inputs:
            converter.add_tensor(self.name, each.stored.name, each.pattern, take(each))
        with torch.inference_mode(False), torch.no_grad():
            made = converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Fallback(NamedTuple):
    recipe: Recipe
    reason: str


class Made(NamedTuple):
    shape: Dims | None
    """None if only the values will tell."""
    dtype: torch.dtype


class Conversions:
    """Of one checkpoint, for one model. `names` are the model's, and their values are not used."""

    def __init__(self, model: Any, transforms: Sequence[Any], names: dict[str, Any]) -> None:
        from transformers.core_model_loading import WeightConverter, rename_source_key

        self._rename_key = rename_source_key
        self.model = model
        self._names = names
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {p: each for each in self._converters for p in each.source_patterns}
        self.assemblies: list[Assembly] = []
        self.fallbacks: list[Fallback] = []
        self.made: dict[str, Made] = {}
        self.unused: dict[str, str] = {}
        """From a stored name to what transformers would call it."""
        self.discarded: set[str] = set()
        """Stored tensors that a converter takes, and of which it keeps nothing."""

    def find(
        self,
        stored: Sequence[Stored],
        is_as_held: bool,
        choose_dtype: ChooseDType,
        needs_no_renaming: Callable[[Stored, str], bool],
    ) -> None:
        shapes = [each.shape for each in stored]
        for recipe in self._recipes(stored, is_as_held, choose_dtype):
            try:
                self._add_boxes(recipe, shapes, needs_no_renaming)
            except Exception as error:  # If the real tensors fail too, that run will say why.
                reason = str(error) if isinstance(error, NotBoxesError) else "it needs the values"
                self.fallbacks.append(Fallback(recipe, reason))
                self.made |= dict.fromkeys(recipe.outputs(), Made(None, recipe.inputs[0].dtype))

    def _recipes(
        self, stored: Sequence[Stored], is_as_held: bool, choose_dtype: ChooseDType
    ) -> list[Recipe]:
        recipes: dict[str, Recipe] = {}
        for source in _in_transformers_order(stored):
            tensor = stored[source]
            name, pattern = self._rename(tensor, is_as_held)
            if name not in self._names:
                self.unused[tensor.name] = name
                continue
            recipe = recipes.get(name)
            if recipe is None:
                recipe = recipes[name] = Recipe(name, pattern and self._by_pattern[pattern])
            elif pattern is None or recipe.converter is None:
                raise RequestError(
                    f"two stored tensors would both be the model's {name!r}: "
                    f"{recipe.inputs[0].stored.name!r} and {tensor.name!r}; remove one"
                )
            dtype = choose_dtype(tensor, name, recipe.converter)
            recipe.inputs.append(Input(source, tensor, pattern, dtype))
        return list(recipes.values())

    def _rename(self, tensor: Stored, is_as_held: bool) -> tuple[str, str | None]:
        """With the converter's pattern that it matches."""
        prefix, names = self.model.base_model_prefix, self._names
        ways: list[tuple[list[Any], list[Any]]] = [(self._renamings, self._converters), ([], [])]
        tried = []
        for renamings, converters in reversed(ways) if is_as_held else ways:
            for spelling in (tensor.name, *tensor.other_names):
                found = self._rename_key(spelling, renamings, converters, prefix, names)
                if found[0] in names:
                    return found
                tried.append(found)
        return tried[-1 if is_as_held else 0]

    def _add_boxes(
        self, recipe: Recipe, shapes: list[Dims], needs_no_renaming: Callable[[Stored, str], bool]
    ) -> None:
        for dtypes in {(each.stored.dtype, each.dtype) for each in recipe.inputs}:
            if not is_cast_on_the_way(*dtypes):
                raise NotBoxesError("it casts {} to {}".format(*dtypes))
        if recipe.converter is None:
            [(source, tensor, _, dtype)] = recipe.inputs
            self.made[recipe.name] = Made(tensor.shape, dtype)
            if not needs_no_renaming(tensor, recipe.name):
                whole = _excerpts.whole(source, tensor.shape)
                self.assemblies.append(Assembly(recipe.name, tensor.shape, [whole]))
            return
        results = recipe.run(
            self.model, lambda each: stored_tensor(each.source, each.stored.shape, each.dtype)
        )
        assemblies = []
        for name, result in results.items():
            if not isinstance(result, Recorded) or not result.excerpts:
                raise NotBoxesError("it makes values of its own")
            excerpts = _excerpts.readable(result.excerpts, shapes)
            assemblies.append(Assembly(name, result.dims, excerpts))
        self.assemblies += assemblies
        kept = {excerpt.source for each in assemblies for excerpt in each.excerpts}
        self.discarded |= {each.stored.name for each in recipe.inputs if each.source not in kept}
        self.made |= {each.name: Made(each.shape, results[each.name].dtype) for each in assemblies}


def _in_transformers_order(stored: Sequence[Stored]) -> list[int]:
    """It is that of the experts in a stack, and some renamings depend on it too."""
    from transformers.core_model_loading import dot_natural_key

    # Its key goes component by component, and even many names have few distinct ones.
    names = [each.name.split(".") for each in stored]
    components = sorted(set(itertools.chain.from_iterable(names)), key=dot_natural_key)
    place = {component: i for i, component in enumerate(components)}.__getitem__
    keys = [tuple(map(place, name)) for name in names]
    return sorted(range(len(stored)), key=keys.__getitem__)
