"""A float tensor whose values exist only while an operation needs them.

Each read works on a temporary copy, so a write to that copy would be lost. Slices and other views therefore stay
LazyTensors, and every write, through any of them, first asks the tensor at the root for lasting memory.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hfquant.errors import InputError

aten = torch.ops.aten

# Functions that bypass the dispatcher, and go straight to a tensor's memory.
_READ_MEMORY = {Tensor.tolist, Tensor.__deepcopy__, Tensor.__reduce_ex__}
_SHARE_MEMORY = {Tensor.numpy, Tensor.__array__}
_WRITE_MEMORY = {Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_}
# Whoever gets an address or a storage may keep it and write through it, so these too need memory that lasts.
_WRITE_MEMORY |= {Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
_WRITE_MEMORY.add(Tensor.const_data_ptr)  # type: ignore[attr-defined]
_RESHAPES = (aten.expand.default, aten.view.default)

_slices: WeakValueDictionary[int, "Slice"] = WeakValueDictionary()


class LazyTensor(Tensor):
    """A tensor with a shape, a dtype and a device, but no storage. Each operation that reads it calls `produce`."""

    _is_param = True  # so that it is an nn.Parameter
    _is_hf_initialized = True  # so that transformers leaves it alone

    produce: Callable[[], Tensor]
    parent: "LazyTensor | None" = None  # the tensor that this one is a view of

    @staticmethod
    def __new__(
        cls: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, produce: Any, strides: Any = None
    ) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        self.produce = produce
        return self

    def materialize(self) -> Tensor:
        return self.produce().to(self.device, self.dtype)

    def edits(self) -> int:
        """Returns a count that rises whenever values that were produced earlier go out of date."""
        return 0 if self.parent is None else self.parent.edits()

    def writable(self) -> Tensor:
        """Returns the values in memory that lasts, so that a write to them is not lost."""
        if self.parent is None:
            raise InputError("This model rewrites a weight as it runs. Load it, and use hfquant.quantize.")
        self.parent.writable()
        return self.materialize()

    def shortcut(self, func: Any, args: tuple[Any, ...]) -> Tensor | None:
        """Returns an operation's result if that needs few values or none, as with a transpose, and otherwise None."""
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                return LazyTensor(tuple(self.shape), self.dtype, self.device, self.produce)
        if func is aten.embedding.default and args[0] is self and type(self) is LazyTensor:  # only some rows are cast
            return func(table := self.produce(), args[1].to(table.device)).to(self.device, self.dtype)
        if func is aten.select.int and args[1] == 0 and type(self) is LazyTensor:  # only one expert of a stack is cast
            with torch.inference_mode(self.is_inference()):
                shape, strides = tuple(self.shape[1:]), self.stride()[1:]
                return LazyTensor(shape, self.dtype, self.device, lambda: self.produce()[args[2]], strides)
        if func in _RESHAPES and tuple(args[1]) == self.shape and type(self) is LazyTensor:  # as a batched product does
            with torch.inference_mode(self.is_inference()):
                return LazyTensor(tuple(self.shape), self.dtype, self.device, self.produce, self.stride())
        # A product's backward pass saves the transpose. A Slice would keep every layer's values in memory.
        is_transpose = func is aten.transpose.int and {axis % self.ndim - self.ndim for axis in args[1:]} == {-2, -1}
        if is_transpose or (func is aten.t.default and self.ndim == 2):
            with torch.inference_mode(self.is_inference()):
                shape, strides = swap_last_two(tuple(self.shape)), swap_last_two(self.stride())
                return LazyTensor(shape, self.dtype, self.device, lambda: self.materialize().mT, strides)
        return None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serves the functions that need real memory, such as `numpy`.

        Defining this also keeps nn.MultiheadAttention off its fused fast path, which would decode every weight.
        """
        kwargs = kwargs or {}
        if func in _READ_MEMORY:
            return func(args[0].materialize(), *args[1:], **kwargs)
        if func in _SHARE_MEMORY:
            array = func(args[0].materialize(), *args[1:], **kwargs)
            array.flags.writeable = False
            return array
        if func in _WRITE_MEMORY:
            target = args[0].writable() if isinstance(args[0], LazyTensor) else args[0]
            return func(target, *materialized(args[1:]), **kwargs)
        if func == Tensor.data.__get__ and not args[0].is_meta:  # type: ignore[attr-defined]
            return _views(args[0], identity)  # with memory, so that `other.data = this.data` works
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return args[0].replace_data(args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def replace_data(self, values: Tensor) -> None:
        """Implements `tensor.data = values`."""
        raise InputError("This view of a weight cannot be given other memory. Use copy_, or clone it first.")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for argument in () if kwargs else args:
            if isinstance(argument, LazyTensor) and (result := argument.shortcut(func, args)) is not None:
                return result
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        # Inference mode hands over composites such as `linear` whole. Their pieces may have shortcuts.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], LazyTensor):
            return _views(args[0], lambda values: func(values, *args[1:], **kwargs))
        return func(*materialized(args), **materialized(kwargs))


class Slice(LazyTensor):
    """A view of a LazyTensor. It keeps the values that it was cut from, until its root is edited."""

    _is_param = False

    parent: LazyTensor
    cut: Callable[[Tensor], Tensor]  # from the parent's values to this view's
    kept: tuple[int, Tensor]  # the root's count of edits when the values were cut, and the values

    @staticmethod
    def __new__(cls: Any, parent: LazyTensor, cut: Callable[[Tensor], Tensor], values: Tensor) -> Any:
        self = Tensor._make_subclass(cls, values)
        self.parent, self.cut, self.kept = parent, cut, (parent.edits(), values)
        _slices[id(self)] = self
        return self

    def materialize(self) -> Tensor:
        if self.kept[0] != self.edits():
            self.kept = self.edits(), self.cut(self.parent.materialize())
            with torch._C.DisableTorchFunctionSubclass():
                self.data = self.kept[1]
        return self.kept[1]

    def shortcut(self, func: Any, args: tuple[Any, ...]) -> Tensor | None:
        return None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.materialize())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__format__:
            return format(args[0].materialize(), args[1])
        return super().__torch_function__(func, types, args, kwargs)


def refresh_slices() -> None:
    """Points each Slice of an edited weight at the new values now, since `other.data = slice` bypasses dispatch."""
    for reference in _slices.valuerefs():
        if (view := reference()) is not None:
            view.materialize()


def swap_last_two(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def identity(values: Tensor) -> Tensor:
    return values


def materialized(tree: Any) -> Any:
    return tree_map_only(LazyTensor, lambda tensor: tensor.materialize(), tree)


def _views(parent: LazyTensor, cut: Callable[[Tensor], Any]) -> Slice | list[Slice]:
    # torch lets a view be an inference tensor only if its base is one.
    with torch.inference_mode(parent.is_inference()):
        values = parent.materialize()
        found = cut(values.clone() if values.is_inference() and not parent.is_inference() else values)
        if isinstance(found, Tensor):
            return Slice(parent, cut, found)
        return [Slice(parent, lambda values, i=i: cut(values)[i], piece) for i, piece in enumerate(found)]  # type: ignore[misc]


def _write(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation that changes some of its arguments: one in place, a `foreach`, or one with `out=`."""
    if torch.Tag.inplace_view in func.tags:
        raise InputError(f"{func.overloadpacket.__name__} cannot re-lay a weight's memory. Assign to its .data.")
    declared = func._schema.arguments
    written = {argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write}

    def real(name: str, value: Any) -> Any:
        return tree_map_only(LazyTensor, lambda tensor: tensor.writable(), value) if name in written else value

    args = tuple(real(argument.name, value) for argument, value in zip(declared, args, strict=False))
    kwargs = {name: real(name, value) for name, value in kwargs.items()}
    return func(*materialized(args), **materialized(kwargs))
