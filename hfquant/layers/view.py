"""WeightView, the tensor that `layer.weight` returns once the weight is quantized.

Many models compute with a child's weight instead of calling the child: attention, recurrent layers, experts.
They get a tensor that looks like the float weight. Transposing it, picking an expert and multiplying by it need
no decoding, and the product runs in a quantized kernel. Any other read decodes a temporary copy. A write turns the
weight float (see `editing`).
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hfquant import kernels
from hfquant.formats import Matrix
from hfquant.layers import editing
from hfquant.layers.geometry import Encoding
from hfquant.layers.lazy import LazyTensor, Slice, identity, materialized, swap_last_two
from hfquant.layers.peft_calls import COMPARES_ADDRESSES, called_by

aten = torch.ops.aten
_DEVICE, _META = torch.ops.prim.device.default, torch.device("meta")

_views_in_use: WeakValueDictionary[tuple[Any, ...], "WeightView"] = WeakValueDictionary()


class WeightView(LazyTensor):
    """A stand-in for a quantized weight, its transpose or one of its experts, with the float one's shape and dtype."""

    matrix: Matrix
    encoding: Encoding
    parent: "WeightView | None" = None
    cut: Callable[[Tensor], Tensor]  # from the parent's values to this view's
    is_whole = True  # False for one expert's slice, whose parts are shared with the other experts

    @staticmethod
    def __new__(cls: Any, matrix: Matrix, encoding: Encoding, strides: tuple[int, ...] | None = None) -> Any:
        # `other.data = view` takes a tensor's storage without asking it, and this one has none. torch refuses that
        # between a meta tensor and a real one. So the view is built on meta, and answers with its codes' device.
        self = Tensor._make_wrapper_subclass(
            cls, encoding.shape, strides, dtype=matrix.dtype, device=_META, dispatch_device=True
        )
        self.matrix, self.encoding = matrix, encoding
        torch._C._set_throw_on_mutable_data_ptr(self)  # for `to_dlpack` and C++ extensions, which do not ask either
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _DEVICE:
            return args[0].codes.device
        return super().__torch_dispatch__(func, types, args, kwargs)

    @property
    def root(self) -> "WeightView":
        """The view of the whole weight that this view was cut from, as `layer.weight` returned it."""
        return self if self.parent is None else self.parent.root

    @property
    def codes(self) -> Tensor:
        return self.matrix.parts["codes"]

    @property
    def float_form(self) -> nn.Parameter | None:
        return editing.float_form(self.root.matrix)

    def make_float(self) -> nn.Parameter:
        editing.warn_once()
        return editing.make_float(self.root.matrix, self.root.encoding)

    def materialize(self) -> Tensor:
        if (parameter := self.float_form) is not None:
            return parameter.detach() if self.parent is None else self._part_of_float_memory()
        if self.is_contiguous():
            return editing.decode(self.matrix, self.encoding).contiguous()
        return editing.decode(self.matrix, _transposed(self.encoding)).contiguous().mT

    def _part_of_float_memory(self) -> Any:
        return (
            self.cut(self.parent._part_of_float_memory())
            if self.parent is not None
            else editing.float_memory(self.matrix)
        )

    def edits(self) -> int:
        return editing.edits(self.root.matrix)

    def writable(self) -> Tensor:
        self.make_float()
        return self.materialize()

    def replace_data(self, values: Tensor) -> None:
        if self.parent is not None:
            return super().replace_data(values)
        source = values.parent if isinstance(values, Slice) and values.cut is identity else values
        if isinstance(source, WeightView) and source.is_plain_weight and source.codes is self.codes:
            return None  # as in `weight.data = weight.data.to(device)`, when it is there already
        parameter = self.make_float()
        if values.shape != parameter.shape:  # resized, as for new tokens, whose rows are yet to be trained
            parameter.requires_grad_(True)
        parameter.data = materialized(values)

    @property
    def is_plain_weight(self) -> bool:
        """Whether this is all of a weight that is still quantized, and not transposed."""
        return self.is_whole and self.encoding == self.root.encoding and self.float_form is None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Forwards calls to the float parameter if the weight has turned float since this view was made."""
        if args and isinstance(weight := args[0], WeightView) and weight.parent is None:
            if func is Tensor.data_ptr and weight.is_plain_weight and called_by(COMPARES_ADDRESSES):
                return weight.codes.data_ptr()
            if _asks_for_gradients(func, args, kwargs or {}):
                weight.make_float()
            if weight.float_form is not None and func != Tensor.data.__set__:  # type: ignore[attr-defined]
                return func(weight.float_form, *args[1:], **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def shortcut(self, func: Any, args: tuple[Any, ...]) -> Tensor | None:
        if self.float_form is not None:
            return None
        shape, axes = self.encoding.shape, self.encoding.axes
        if func in (aten.detach.default, aten.alias.default):
            return self._view(identity, self.matrix, self.encoding, self.stride())
        if func in (aten.mul_.Tensor, aten.div_.Tensor) and isinstance(args[1], int | float):
            return self._rescale(func, args[1])
        if axes == "conv":
            return None
        if func is aten.t.default or (func is aten.transpose.int and self._last_two(args[1], args[2])):
            return self._view(
                lambda values: values.mT, self.matrix, _transposed(self.encoding), swap_last_two(self.stride())
            )
        if func is aten.select.int and len(shape) > 2 and args[1] == 0:
            return self._expert(args[2])
        if func is aten.index.Tensor and len(shape) > 2 and len(args[1]) == 1 and _is_number(args[1][0]):
            return self._expert(int(args[1][0]))
        is_product = func in (aten.mm.default, aten.addmm.default, aten.bmm.default)
        if is_product and axes == "in_out" and args[-1] is self and not isinstance(args[-2], WeightView):
            return self._multiply(func, *materialized(args[:-1]))
        return None

    def _multiply(self, func: Any, *operands: Tensor) -> Tensor | None:
        x = operands[-1]
        if func is not aten.bmm.default:
            y = kernels.bind(self.matrix).linear(x)
            return y.add_(operands[0]) if func is aten.addmm.default else y
        if len(x) != self.encoding.shape[0]:
            return None
        return torch.stack([kernels.bind(self._expert(i).matrix).linear(tokens) for i, tokens in enumerate(x)])

    def _rescale(self, func: Any, factor: float) -> Tensor | None:
        """Multiplies or divides the weight in place through its scales, so it stays quantized. RWKV does this."""
        if not (self.is_whole and 0 < factor < inf) or self.is_meta:
            return None
        for name in self.matrix.format.proportional_parts:
            if name in self.matrix.parts:
                func(self.matrix.parts[name].detach(), factor)
        editing.count_edit(self.matrix)
        return self

    def _view(
        self, cut: Callable[[Tensor], Tensor], matrix: Matrix, encoding: Encoding, strides: tuple[int, ...]
    ) -> "WeightView":
        with torch.inference_mode(self.is_inference()):
            view = WeightView(matrix, encoding, strides)
        view.parent, view.cut, view.is_whole = self, cut, self.is_whole and matrix is self.matrix
        return view

    def _last_two(self, *axes: int) -> bool:
        rank = len(self.encoding.shape)
        return {axis % rank for axis in axes} == {rank - 2, rank - 1}

    def _expert(self, index: int) -> "WeightView":
        count, *shape = self.encoding.shape
        rows = self.matrix.rows // count
        start = range(count)[index] * rows
        matrix, encoding = self.matrix.take(slice(start, start + rows)), replace(self.encoding, shape=tuple(shape))
        return self._view(lambda values: values[index], matrix, encoding, self.stride()[1:])


def view_of(matrix: Matrix, encoding: Encoding) -> WeightView:
    """Returns the view of a whole weight. A live view is reused, so that `head.weight is embedding.weight`."""
    mode = matrix.dtype, matrix.parts["codes"].device, torch.is_inference_mode_enabled()
    key = (*map(id, matrix.parts.values()), encoding.shape, encoding.axes, *mode)  # a live view keeps its parts alive
    if (view := _views_in_use.get(key)) is None:
        view = _views_in_use[key] = WeightView(matrix, encoding)
    return view


def _transposed(encoding: Encoding) -> Encoding:
    return replace(
        encoding, shape=swap_last_two(encoding.shape), axes="in_out" if encoding.axes == "out_in" else "out_in"
    )


def _asks_for_gradients(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
        return bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    return False


def _is_number(index: Tensor) -> bool:
    return index.ndim == 0 and index.dtype in (torch.int64, torch.int32)
