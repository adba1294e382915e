"""Watches a loader run on placeholders, and puts off its copies so that they become one load.

The loader runs once, and cannot tell: before it uses memory that a copy is due in, that copy is
made, and a placeholder gets its values before anything is computed from it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tpload._collector import collector_paused
from tpload._engines import placeholders
from tpload._engines.placeholders import Call, Form, Node, Placeholder, leaves, name_of, node_of
from tpload._engines.supply import Supply, unobserved
from tpload._engines.writes import Axes, Box, Footprint, Write, Writes, base_of, is_plain_memory
from tpload._excerpts import Dims, NotBoxesError
from tpload._recording import stored_tensor
from tpload._slots import Slot, Storage

CPU = torch.device("cpu")
MOST_BOXES_IN_A_COPY = 1024

# These reach a tensor's memory without an operator, or move all of it.
RAW_ACCESS = frozenset(
    """__array__ __cuda_array_interface__ __deepcopy__ __dlpack__ __format__ __reduce_ex__ __repr__
    _typed_storage const_data_ptr data_ptr numpy resize_ resize_as_ share_memory_ storage tolist
    untyped_storage""".split()  # noqa: SIM905
)
# The commonest calls on parameters by far, and they touch no values.
VIEWING = frozenset({"__getitem__", "data", "narrow"})


class Copy(NamedTuple):
    """How a form goes into any target of one shape, strides and dtype."""

    dtype: str
    axes: Axes
    reach: int
    size: int
    boxes: list[Box]


class Recorder:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._writes = Writes()
        self._placeholders = placeholders.Placeholders()
        self._unread: dict[int, weakref.ref[Node]] = {}
        self._forms: dict[tuple[Dims, torch.dtype], Form] = {}
        self._newest = -1
        self._thread = threading.get_ident()
        self._has_other_threads = False
        supply.is_awaited = self._is_awaited
        self.has_copied_newest = False
        self.journal: list[Write] | None = None
        """If it is a list, it gets the copies that are put off."""
        self.detours = 0
        """Counts whatever the loader does to tensors, except to have the newest simply copied."""
        self.used_late: set[int] = set()
        """The stored tensors that it has used after it took the next."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with collector_paused(), _Calls(self), _Operators(self):
            yield
        self._placeholders.make_real()
        self.catch_up()

    def offer(self, number: int) -> torch.Tensor:
        """What the loader gets for a stored tensor."""
        self._newest, self.has_copied_newest = number, False
        stored = self._supply.entries[number].stored
        if number in self._supply.ready or 0 in stored.shape or self._has_other_threads:
            self.detours += 1
            return self._supply.whole(number, of_any_kind=self._has_other_threads)
        with torch._C.DisableTorchFunction():
            kind = stored.shape, stored.dtype
            if kind not in self._forms:
                self._forms[kind] = Form(stored_tensor(0, *kind))
            read = functools.partial(self._read, number)
            node = Node(self._forms[kind], (number,), kind[1], CPU, read)
            self._unread[number] = weakref.ref(node)
            return self._placeholders.make(node)

    def recall(self, write: Write) -> None:
        """Copies that the loader would have asked for now."""
        with self._supply.lock:
            if self._writes.meeting(write.base, write.footprint):
                self._supply.write(self._writes.take_in(write.base))
            self._writes.add(write)
            if self._has_other_threads:
                self.catch_up()

    def catch_up(self) -> None:
        with self._supply.lock:
            self._supply.write(self._writes.take_all())

    def before_use(self, tensor: object, *, of_its_storage: bool = False) -> None:
        if not isinstance(tensor, torch.Tensor) or type(tensor) is Placeholder or tensor.is_meta:
            return
        with self._supply.lock:
            if not is_plain_memory(tensor):  # It may wrap any memory.
                self.detours += 1
                self.catch_up()
            elif self._writes.are_due_in(base := base_of(tensor)) and tensor.numel():
                touched = () if of_its_storage else self._writes.meeting(base, Footprint.of(tensor))
                if touched or of_its_storage:
                    self.detours += 1
                    due = self._writes.take_in(base)
                    self._supply.write(due, touched or due)

    def before_collective(self) -> None:
        self.detours += 1
        with self._supply.lock, unobserved():
            self._supply.rounds.pause()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """One that has a placeholder among its arguments."""
        call = Call(function, args, kwargs)
        for node in call.nodes:
            if node.value is not None:
                break
        else:
            with _OperatorsUnobserved(), torch._C.DisableTorchFunction():
                try:
                    return self._without_values(call.name, call, args)
                except Exception:  # The real tensors will do it right, or say why not.
                    pass
        self.detours += 1
        result = placeholders.with_values(call, args)
        if call.name == "detach":  # nn.Parameter insists that it keeps the type.
            with unobserved():
                form = Form(stored_tensor(0, tuple(result.shape), result.dtype))
                node = Node(form, (), result.dtype, result.device, lambda: result)
                node.resolve()
                return self._placeholders.make(node)
        return result

    def _without_values(self, name: str, call: Call, args: Any) -> Any:
        if name in placeholders.ABOUT_STRIDES:
            return call.on(Node.outline)
        if name == "copy_" and len(args) > 1:
            self._put_off(*call.arguments[:2])
            return args[0]
        if name == "__setitem__" and _is_basic(args[1]) and is_plain_memory(args[0]):
            return self._put_off(args[0][args[1]], call.arguments[2])
        derived = placeholders.derive(call)
        if isinstance(derived, Node):
            return self._placeholders.make(derived)
        return tuple(map(self._placeholders.make, derived))

    def _put_off(self, target: torch.Tensor, node: Node) -> None:
        if not is_plain_memory(target) or target.is_conj() or target.is_neg():
            raise NotBoxesError("its target is no plain memory")
        kind = target.shape, target.stride(), target.dtype, node.dtype, node.is_cast
        copy = node.form.copies.get(kind)
        if copy is None:
            copy = node.form.copies[kind] = self._plan(target, node)
        supply, address, gpu = self._supply, target.data_ptr(), target.get_device()
        slots = []
        for source, offset, shape, strides, region in copy.boxes:
            number = node.sources[source]
            name, storage = (
                supply.entries[number].stored.name,
                Storage(address + offset, strides, gpu),
            )
            slots.append((number, Slot(name, copy.dtype, shape, storage, region)))
        footprint = Footprint(address, copy.axes, copy.reach)
        # Our own view, since the loader may give its tensor other memory.
        write = Write(target.detach(), base_of(target), footprint, copy.size, slots)
        with supply.lock:
            if self._has_other_threads or not supply.ready.keys().isdisjoint(node.sources):
                raise NotBoxesError("it has been read, or another thread may need it")
            earlier = self._writes.meeting(write.base, footprint)
            if earlier and any(each.footprint != footprint for each in earlier):
                raise NotBoxesError("it must come after an earlier copy")
            self._writes.add(write)
        self.has_copied_newest = True
        if earlier or node.sources != (self._newest,):
            self.detours += 1
            self.used_late.update(node.sources)
        if self.journal is not None:
            self.journal.append(write)

    def _plan(self, target: torch.Tensor, node: Node) -> Copy:
        dims, excerpts = node.form.dims, node.form.excerpts
        if target.dtype == node.dtype:
            dtype = node.form.dtype
        elif placeholders.can_cast(node, target.dtype):
            dtype = target.dtype
        else:
            raise NotBoxesError(f"it casts to {target.dtype}")
        extra = target.ndim - len(dims)
        if extra < 0 or target.shape != (1,) * extra + dims or not target.numel():
            raise NotBoxesError("it broadcasts")
        target = target[(0,) * extra] if extra else target
        footprint = Footprint.of(target)
        if footprint.repeats_itself() or len(excerpts) > MOST_BOXES_IN_A_COPY:
            raise NotBoxesError("it is too intricate")
        wholes = [self._supply.entries[number].stored.shape for number in node.sources]
        boxes = [Box.of(each, wholes[each.source], target) for each in excerpts]
        return Copy(str(dtype), footprint.axes, footprint.reach, target.nbytes, boxes)

    def _is_awaited(self, number: int) -> bool:
        return number > self._newest or (number in self._unread and bool(self._unread[number]()))

    def _read(self, number: int) -> torch.Tensor:
        self.used_late.add(number)
        if threading.get_ident() != self._thread:
            # We cannot see what that thread does with the model, so no copy may be due any more.
            self._has_other_threads = True
            self.catch_up()
        tensor = self._supply.whole(number)
        self._unread.pop(number, None)
        return tensor


def is_recording() -> bool:
    """On this thread."""
    return any(isinstance(mode, _Operators) for mode in _get_current_dispatch_mode_stack())


def _is_basic(index: object) -> bool:
    """Whether indexing by it gives a view."""
    if type(index) is int:
        return True
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is None or each is ... or type(each) in (int, slice) for each in parts)


class _OperatorsUnobserved:
    """Several times quicker than `unobserved`, for what every call of the loader's passes."""

    def __enter__(self) -> None:
        self._modes = []
        while torch._C._len_torch_dispatch_stack():
            self._modes.append(torch._C._pop_torch_dispatch_stack(None))

    def __exit__(self, *_: object) -> None:
        while self._modes:
            torch._C._push_on_torch_dispatch_stack(self._modes.pop())


class _Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        is_on_placeholder = bool(args) and type(args[0]) is Placeholder
        if name in placeholders.DESCRIBING and args:
            if not is_on_placeholder:
                return function(*args, **kwargs)
            if node_of(args[0]).value is None:
                with torch._C.DisableTorchFunction():
                    return function(*args, **kwargs)
        if is_on_placeholder or Placeholder in types:
            return self._recorder.call(function, args, kwargs)
        if name in VIEWING and not kwargs and all(map(_is_basic, args[1:])):
            if is_plain_memory(args[0]):
                with torch._C._DisableTorchDispatch():
                    return function(*args)
        elif Placeholder in map(type, leaves((*args, *kwargs.values()))):
            return self._recorder.call(function, args, kwargs)
        elif args and name in RAW_ACCESS:
            self._recorder.detours += name != "tolist"  # The others may lead to writes.
            with torch._C.DisableTorchFunction():
                self._recorder.before_use(args[0], of_its_storage=True)
        return function(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and _is_composite(operator):
            # Such as `to` and `reshape`, which may copy. Only inference mode leaves them whole.
            with self:
                return operator.decompose(*args, **kwargs)
        if not operator.is_view:
            self._recorder.detours += operator._schema.is_mutable or operator.namespace != "aten"
            with torch._C.DisableTorchFunction():
                for each in leaves((*args, *kwargs.values())):
                    self._recorder.before_use(each)
            if "c10d" in operator.namespace:
                self._recorder.before_collective()
        return operator(*args, **kwargs)


@functools.cache
def _is_composite(operator: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))
