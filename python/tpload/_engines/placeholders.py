"""Stand-ins for stored tensors, which get their values only if a loader cannot do without them."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from tpload._excerpts import NotBoxesError
from tpload._recording import Recorded
from tpload._slots import is_cast_on_the_way

REARRANGING = frozenset(
    """T mT __getitem__ cat chunk clone concat concatenate contiguous data detach flatten moveaxis
    movedim narrow permute reshape select split split_with_sizes squeeze stack swapaxes t
    tensor_split transpose unbind unflatten unsqueeze view""".split()  # noqa: SIM905
)
CONVERTING = frozenset({"bfloat16", "cpu", "cuda", "double", "float", "half", "to"})
DESCRIBING = frozenset(
    """__hash__ __len__ device dim dtype element_size get_device is_complex is_cpu is_cuda
    is_floating_point is_meta is_sparse itemsize layout nbytes ndim ndimension nelement numel
    requires_grad shape size""".split()  # noqa: SIM905
)
ABOUT_STRIDES = frozenset({"is_contiguous", "storage_offset", "stride"})
_SEQUENCES = (list, tuple)


@functools.lru_cache(maxsize=1024)
def name_of(function: Any) -> str:
    """A property's getter goes by the property's name."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def leaves(items: Iterable[Any]) -> list[Any]:
    found = []
    for each in items:
        if isinstance(each, _SEQUENCES):
            found += leaves(each)
        else:
            found.append(each)
    return found


def replaced(items: Iterable[Any], kind: type, replace: Callable[[Any], Any]) -> list[Any]:
    return [
        replace(each)
        if type(each) is kind
        else type(each)(replaced(each, kind, replace))
        if type(each) in _SEQUENCES
        else each
        for each in items
    ]


class Call:
    """As the loader made it, with the placeholders' nodes in their places."""

    def __init__(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self.function = function
        self._keywords = tuple(kwargs)
        self.arguments: list[Any] = [*args, *kwargs.values()]
        """Those with keywords come last."""
        first, *others = self.arguments
        self._takes_integers = type(first) is Placeholder and {int}.issuperset(map(type, others))
        if self._takes_integers:  # Most do, and there are several for each stored tensor.
            self.arguments[0] = node_of(first)
            self.nodes: list[Node] = self.arguments[:1]
        else:
            self.arguments = replaced(self.arguments, Placeholder, node_of)
            self.nodes = [each for each in leaves(self.arguments) if type(each) is Node]

    @property
    def name(self) -> str:
        return name_of(self.function)

    def on(self, take: Callable[[Node], Any]) -> Any:
        values = replaced(self.arguments, Node, take)
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        return self.function(*values[:count], **kwargs)

    def signature(self) -> Hashable | None:
        """All but its first argument. None unless that is a node and the rest are numbers."""
        others = self.arguments[1:]
        if self._takes_integers:
            return self.function, self._keywords, *others
        if type(self.arguments[0]) is not Node:
            return None
        for each in leaves(others):
            for part in (each.start, each.stop, each.step) if type(each) is slice else (each,):
                if not (type(part) is int or part is None or part is ...):
                    return None
        return self.function, self._keywords, repr(others)


class Form:
    """Which elements a node has of its stored tensors, which it numbers from 0.

    Layers and experts of one shape share their forms, so torch sees each kind of call only once.
    """

    def __init__(self, recorded: Recorded) -> None:
        self.dims, self.excerpts = recorded.dims, recorded.excerpts
        self.dtype = recorded.dtype
        """What the pipeline must give: the node's own, unless its bytes are seen as another."""
        self.results: dict[Hashable, Form | list[Form]] = {}
        self.outline: torch.Tensor | None = None
        self.size = torch.Size(self.dims)
        self.copies: dict[Hashable, Any] = {}
        """The recorder's: how it goes into each kind of target."""


class Node:
    """What a placeholder stands for: a stored tensor, or a result of calls on some."""

    def __init__(
        self,
        form: Form,
        sources: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        origin: Callable[[], torch.Tensor] | Call,
        output: int | None = None,
    ) -> None:
        self.form = form
        self.sources = sources
        self.dtype = dtype
        self.device = device
        self.is_cast = False
        self.value: torch.Tensor | None = None
        self._origin = origin
        self._output = output
        self._derived: list[weakref.ref[Node]] = []
        for parent in origin.nodes if isinstance(origin, Call) else ():
            parent._derived.append(weakref.ref(self))
            self.is_cast |= parent.is_cast

    def resolve(self) -> torch.Tensor:
        """All that derives from it follows at once, since the loader may go on to change it."""
        if self.value is None:
            origin = self._origin
            value = self._pick(origin.on(Node.resolve)) if isinstance(origin, Call) else origin()
            if self.value is None:  # Else resolving a parent has come back here.
                self.value = value
                for reference in self._derived:
                    if (node := reference()) is not None:
                        node.resolve()
        assert self.value is not None
        return self.value

    def outline(self) -> torch.Tensor:
        """On the meta device, with the strides that its value would have."""
        if self.form.outline is None:
            if not isinstance(self._origin, Call):
                outline = torch.empty(self.form.dims, dtype=self.dtype, device="meta")
            elif self._origin.name in CONVERTING:
                outline = self._origin.nodes[0].outline().to(self.dtype)
            else:
                outline = self._pick(self._origin.on(Node.outline))
            self.form.outline = outline
        return self.form.outline

    def _pick(self, result: Any) -> torch.Tensor:
        picked: torch.Tensor = result if self._output is None else result[self._output]
        return picked


def derive(call: Call) -> Node | list[Node]:
    """What the call gives, without values. Raises if that cannot be told."""
    first = call.nodes[0]
    signature = call.signature()
    result, sources = first.form.results.get(signature), first.sources
    if result is None:
        others = leaves(call.arguments)
        if any(isinstance(each, torch.Tensor | torch.memory_format) for each in others):
            raise NotBoxesError(f"it calls {call.name} with a tensor or a layout of its own")
        if call.name in CONVERTING and others[0] is first and len(call.nodes) == 1:
            return _converted(call, first)
        if call.name not in REARRANGING:
            raise NotBoxesError(f"it calls {call.name}")
        if seen_as := next((each for each in others if isinstance(each, torch.dtype)), None):
            if seen_as.itemsize != first.dtype.itemsize:
                raise NotBoxesError("it regroups the bytes")
            return Node(first.form, sources, seen_as, first.device, call)
        result, sources = _rearranged(call)
        if signature is not None:
            first.form.results[signature] = result
    if isinstance(result, Form):
        return Node(result, sources, first.dtype, first.device, call)
    return [Node(e, sources, first.dtype, first.device, call, i) for i, e in enumerate(result)]


def _rearranged(call: Call) -> tuple[Form | list[Form], tuple[int, ...]]:
    if len({(node.dtype, node.device, node.is_cast) for node in call.nodes}) > 1:
        raise NotBoxesError("it joins tensors of different kinds")
    sources: list[int] = []

    def renumbered(node: Node) -> Recorded:
        form, first = node.form, len(sources)
        sources.extend(node.sources)
        excerpts = [each._replace(source=each.source + first) for each in form.excerpts]
        return Recorded(form.dims, form.dtype, excerpts)

    # In inference mode torch would not break the call down into those that can be recorded.
    with torch.inference_mode(False), torch.no_grad():
        result = call.on(renumbered)
    forms = Form(result) if isinstance(result, Recorded) else [Form(each) for each in result]
    return forms, tuple(sources)


def _converted(call: Call, node: Node) -> Node:
    sample = call.on(lambda _: torch.empty(0, dtype=node.dtype, device=node.device))
    if sample.dtype == node.dtype:
        return Node(node.form, node.sources, node.dtype, sample.device, call)
    if not can_cast(node, sample.dtype):
        raise NotBoxesError(f"it casts to {sample.dtype}")
    form = Form(Recorded(node.form.dims, sample.dtype, node.form.excerpts))
    result = Node(form, node.sources, sample.dtype, sample.device, call)
    result.is_cast = True
    return result


def can_cast(node: Node, dtype: torch.dtype) -> bool:
    """The pipeline casts once, and from the stored dtype."""
    is_as_stored = not node.is_cast and node.dtype == node.form.dtype
    return is_as_stored and is_cast_on_the_way(node.dtype, dtype)


class Placeholder(torch.Tensor):
    """The recording sees calls on it first. Those of other threads end here, and get its value."""

    _tpload_node: Node

    # A loader asks for these a dozen times a tensor, and through torch that takes far longer.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        node = self._tpload_node
        return node.form.size if node.value is None else node.value.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        node = self._tpload_node
        return node.dtype if node.value is None else node.value.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        node = self._tpload_node
        return node.device if node.value is None else node.value.device

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return with_values(Call(function, args, kwargs or {}), args)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return Call(operator, args, kwargs or {}).on(Node.resolve)


def node_of(placeholder: Placeholder) -> Node:
    return placeholder._tpload_node


def with_values(call: Call, args: Any) -> Any:
    result = call.on(Node.resolve)
    is_in_place = call.name.endswith("_") and args and type(args[0]) is Placeholder
    return args[0] if is_in_place and result is node_of(args[0]).value else result


class Placeholders:
    """Makes them, and knows which are still held."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[Placeholder]] = []

    def make(self, node: Node) -> Placeholder:
        made: Placeholder = torch.Tensor._make_wrapper_subclass(
            Placeholder, node.form.dims, dtype=node.dtype, device=node.device
        )
        made._tpload_node = node
        self._made.append(weakref.ref(made))
        return made

    def make_real(self) -> None:
        """Turns those that the model has kept into ordinary tensors, where they are."""
        if any(each() is not None for each in self._made):
            gc.collect()
        kept = [held for each in self._made if (held := each()) is not None]
        self._made.clear()
        for each in kept:
            value, attributes = node_of(each).resolve(), vars(each)
            del attributes["_tpload_node"]
            real = value.detach()
            if attributes.pop("_is_param", False):
                real = torch.nn.Parameter(real, value.requires_grad)
            vars(real).update(attributes)
            with torch._C.DisableTorchFunction():
                torch.utils.swap_tensors(each, real)
