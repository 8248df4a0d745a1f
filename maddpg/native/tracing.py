"""Running a function once, and recording every operation on tensors, backward passes included."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from maddpg.native.graph import Buffer, Loop, Step, TorchCall, View
from maddpg.native.lowering import lower

aten = torch.ops.aten
ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__", "__format__"}
READS = "it reads a tensor's value in Python"


def is_tracing() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


class TraceError(Exception):
    """The function would not do the same at every call."""


def trace(
    function: Callable[[], Mapping[str, Tensor]], writable: Iterable[Tensor]
) -> tuple[list[Step], dict[str, Tensor]]:
    """Steps that do what `function` does, and the tensors in which they leave its results.

    It runs here, and may change only the `writable` tensors. The steps read all tensors from
    outside it where those lie, so they see new values there.
    """
    with _NoEscapes(), _Recorder(writable) as recorder:
        results = function()
        copies = {
            k: x.detach().clone(memory_format=torch.contiguous_format) for k, x in results.items()
        }
    for tensor in copies.values():
        recorder.view(tensor).buffer.storage = tensor.untyped_storage()
    return recorder.steps, copies


class _NoEscapes(TorchFunctionMode):
    """These ways to a tensor's values pass by the recorder."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in ESCAPES:
            raise TraceError(READS)
        return (_one_hot if func is F.one_hot else func)(*args, **kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the largest index, to check it."""
    if num_classes < 0:
        raise TraceError(READS)
    return (tensor[..., None] == torch.arange(num_classes)).long()


class _Recorder(TorchDispatchMode):
    def __init__(self, writable: Iterable[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self.writable = {self.view(tensor).buffer for tensor in writable}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        if func is aten.lift_fresh.default:  # torch.tensor(...)
            self.constant(args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        _check_shape_is_fixed(func, given)
        arguments = {
            x.name: self.views(given.get(x.name, x.default_value)) for x in schema.arguments
        }
        changed = [x for name in _written(func) for x in _flat(given.get(name)) if x is not None]
        if func is aten.native_batch_norm.default and not given["training"]:  # it only reads
            changed = []
        for buffer in (self.view(tensor).buffer for tensor in changed):
            if buffer.storage is not None and buffer not in self.writable:
                raise TraceError("it changes a tensor that it keeps")

        returned = func(*args, **kwargs)
        results = _flat(returned)
        if not all(x is None or isinstance(x, Tensor) for x in results):
            raise TraceError(READS)
        fresh = [None if x is None or x.untyped_storage() in self.buffers else x for x in results]
        if changed or any(x is not None for x in fresh):  # or it was a view after all
            self.record(func, arguments, changed, fresh)
        return returned

    def record(self, func: Any, arguments: dict, changed: list[Tensor], fresh: list) -> None:
        reads = [x for x in _flat([*arguments.values()]) if isinstance(x, View)]
        outs = [None if x is None else self.view(x, _new_buffer(x)) for x in fresh]
        targets = [self.view(tensor) for tensor in changed]
        # What is overwritten whole gets a new buffer, so that it has one writer and can be fused.
        renewed = len(changed) == 1 and targets[0].buffer.storage is None and targets[0].is_whole
        new = [targets[0]._replace(buffer=_new_buffer(changed[0]))] if renewed else targets
        if (steps := lower(func, new or outs, [*arguments.values()], reads)) is not None:
            self.steps += steps
            if renewed:
                self.view(changed[0], new[0].buffer)
        elif not reads and torch.Tag.nondeterministic_seeded not in func.tags:
            self.constant(*fresh)  # such as torch.arange
        else:
            writes = targets + [out for out in outs if out is not None]
            self.steps.append(TorchCall(func, arguments, outs, reads, writes))

    def constant(self, tensor: Tensor) -> None:
        """Each run starts from a copy, since the function may go on to change it."""
        storage = tensor.untyped_storage()
        kept = View.constant(tensor.new_empty(0).set_(storage.clone()))
        out = kept._replace(buffer=self.view(tensor, _new_buffer(tensor)).buffer)
        if (steps := lower(aten.clone.default, [out], [kept], [kept])) is None:
            raw = {"dtype": torch.uint8, "shape": (storage.nbytes(),)}
            steps = [Loop(out._replace(**raw), kept._replace(**raw))]  # type: ignore[arg-type]
        self.steps += steps

    def view(self, tensor: Tensor, buffer: Buffer | None = None) -> View:
        """With a `buffer`, that holds the tensor's storage from now on."""
        storage = tensor.untyped_storage()
        if buffer or storage not in self.buffers:
            self.buffers[storage] = buffer or Buffer(storage.nbytes(), storage)
        return View.of(tensor, self.buffers[storage])

    def views(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.views(part) for part in value]
        return self.view(value) if isinstance(value, Tensor) else value


@cache
def _written(func: Any) -> list[str]:
    """The arguments that it may change. A schema alone leaves out a batch norm's statistics."""
    info = torch._C._SchemaInfo(func._schema)
    return [each.name for each in func._schema.arguments if info.is_mutable(each.name)]


def _check_shape_is_fixed(func: Any, given: dict[str, Any]) -> None:
    varies = torch.Tag.dynamic_output_shape in func.tags
    if func is aten.index.Tensor:
        varies = any(x is not None and x.dtype == torch.bool for x in given["indices"])
    if varies:
        raise TraceError(f"the shape that {func} gives depends on a tensor's values")


def _new_buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.untyped_storage().nbytes())


def _flat(value: Any) -> list:
    if isinstance(value, list | tuple) and not isinstance(value, View):
        return [leaf for part in value for leaf in _flat(part)]
    return [value]
