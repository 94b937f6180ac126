"""The base of every quantized module. A module keeps its float class as a base, and so its attributes and methods."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hfquant import kernels
from hfquant.errors import InputError
from hfquant.formats import Matrix, dump_format
from hfquant.kernels import ops
from hfquant.kernels.base import PLAIN_TENSORS, Kernel
from hfquant.layers import editing, peft_calls
from hfquant.layers.folding import HOLDS_NORM
from hfquant.layers.geometry import Encoding, part_name
from hfquant.layers.lazy import LazyTensor
from hfquant.layers.view import WeightView, view_of

PEFT_WRAPPED = ("base_layer.", "original_module.")  # the names under which PEFT keeps a layer that it adapts


class LayerParameters(dict[str, Any]):
    """A quantized layer's `_parameters`. When PEFT lists them, it sees each weight in place of that weight's parts."""

    encodings: dict[str, Encoding]  # the same dict as the layer's `encodings`

    def items(self) -> Any:
        if not peft_calls.called_by(peft_calls.READS_STRUCTURE):
            return super().items()
        shown = dict(self)
        for name, encoding in self.encodings.items():
            parts = {part: shown.pop(part_name(name, part)) for part in encoding.layout}
            shown[name] = view_of(Matrix(encoding.format, encoding.rows, encoding.columns, parts), encoding)
        return shown.items()


class QuantizedLayer(nn.Module):
    """A module with at least one quantized weight.

    A weight `w` is replaced by its parts, the frozen parameters `w_codes`, `w_scale` and so on. Reading `self.w` gives
    a WeightView, which looks like the float weight. When its last quantized weight turns float, the module goes back to
    its float class.
    """

    replaces_forward = False  # whether this class's `forward` comes before even a model's own subclass's
    float_class: type[nn.Module]
    encodings: dict[str, Encoding]
    _operator_arguments: dict[str, tuple[str, int, int, tuple[str, ...]]]  # constants that torch.compile can read
    # Each weight's cached kernel, with the parameters' addresses. It changes in place: the engine watches attributes.
    _bound: dict[str, tuple[tuple[int, ...], Kernel]]

    def hold(self, name: str, encoding: Encoding, parts: dict[str, nn.Parameter]) -> None:
        """Replaces the weight `name` with these quantized parts."""
        self.release(name)
        self._register()
        self.__dict__["encodings"][name] = encoding
        names = tuple(part_name(name, part) for part in encoding.layout)
        self._operator_arguments[name] = (dump_format(encoding.format), encoding.rows, encoding.columns, names)
        # Float parts first, since much code takes a model's dtype from its first parameter.
        for part in sorted(encoding.layout, key=lambda part: encoding.layout[part].dtype != torch.float32):
            self.register_parameter(part_name(name, part), parts[part])

    def _register(self) -> None:
        """Lets an edit of a tied weight find this layer, and lets PEFT find the layer's weights."""
        editing.register(self)
        if not isinstance(self._parameters, LayerParameters):
            self._parameters = LayerParameters(self._parameters)
        self._parameters.encodings = self.encodings

    def hold_float(self, name: str, parameter: nn.Parameter | None) -> None:
        """Replaces the quantized weight `name` with a float one, in this layer alone."""
        self.release(name)
        self._parameters[name] = parameter
        if self.encodings:
            return
        self.__class__ = self.float_class  # type: ignore[assignment]
        self._parameters = dict(self._parameters)
        for attribute in ("encodings", "_operator_arguments", "_bound"):
            del self.__dict__[attribute]
        if "_old_forward" in self.__dict__:  # accelerate's hook calls the forward that it found
            self._old_forward = type(self).forward.__get__(self)
        if isinstance(self, nn.RNNBase):
            self._init_flat_weights()

    def make_float(self, name: str) -> nn.Parameter:
        """Decodes the weight `name` for good, here and in the layers that are tied to it."""
        return editing.make_float(self.matrix(name), self.encodings[name])

    @property
    def is_offloaded(self) -> bool:
        return bool(getattr(self.__dict__.get("_hf_hook"), "offload", False))

    def release(self, name: str) -> None:
        """Removes the weight `name`, whether it is float or quantized."""
        self.__dict__["_bound"] = {}
        self._parameters.pop(name, None)
        self.__dict__.setdefault("_operator_arguments", {}).pop(name, None)
        if encoding := self.__dict__.setdefault("encodings", {}).pop(name, None):
            for part in encoding.layout:
                self._parameters.pop(part_name(name, part), None)  # a shallow copy may have removed it

    def matrix(self, name: str = "weight") -> Matrix:
        encoding = self.encodings[name]
        parts = {part: getattr(self, part_name(name, part)) for part in encoding.layout}
        return Matrix(encoding.format, encoding.rows, encoding.columns, parts)

    def multiply(self, x: Tensor) -> Tensor:
        """Returns `x @ matrix.T + bias`, from [..., columns] to [..., rows]."""
        if self.needs_operator(x):
            return ops.linear(x, self.bias, *self.operands("weight"))
        return self.kernel().linear(x)

    def needs_operator(self, x: Tensor) -> bool:
        """Whether to use the registered torch op, because autograd, a tracer or the compiler must see the call."""
        if torch.compiler.is_compiling() or type(x) not in PLAIN_TENSORS or torch._C._is_tracing():
            return True
        if not torch.is_grad_enabled():
            return False
        return x.requires_grad or getattr(self._parameters.get("bias"), "requires_grad", False)

    def operands(self, name: str) -> tuple[str, int, int, list[Tensor]]:
        format_json, rows, columns, names = self._operator_arguments[name]
        return format_json, rows, columns, [getattr(self, part) for part in names]

    def kernel(self, name: str = "weight") -> Kernel:
        """Returns the kernel for a weight, which is cached until one of the parameters moves to another address.

        The cached kernel keeps its tensors alive, so a new tensor can never reuse an address and pass for the old one.
        """
        addresses = tuple([tensor.data_ptr() for tensor in self._parameters.values() if tensor is not None])
        if (bound := self._bound.get(name)) and bound[0] == addresses:
            return bound[1]
        bias = getattr(self, "bias", None)
        kernel = kernels.bind(self.matrix(name), bias)
        keep = not (kernel.holds_copies or self.is_offloaded) and bias is self._parameters.get("bias")
        self._bound.pop(name, None)
        if keep and addresses:  # DataParallel's replicas share this cache, and hold their tensors as plain attributes
            self._bound[name] = addresses, kernel
        return kernel

    def __getattr__(self, name: str) -> Any:
        encoding = self.__dict__.get("encodings", {}).get(name)
        if encoding is None:
            return super().__getattr__(name)
        if torch.compiler.is_compiling():  # the compiler drops this again if only the dtype or shape is read
            format_json, rows, columns, parts = self.operands(name)
            decoded = ops.lookup(torch.arange(rows, device=parts[0].device), format_json, rows, columns, parts)
            return encoding.from_matrix(decoded).to(self.matrix(name).dtype)
        if HOLDS_NORM in self.__dict__ and peft_calls.called_by(peft_calls.ADAPTS):
            raise InputError(
                f"The batch norm {self.__dict__[HOLDS_NORM]} was folded into this convolution, so an adapter's output "
                "would bypass it. Quantize with int8-dynamic, or with int8-static's `fold_batch_norm: false`."
            )
        if peft_calls.called_by(peft_calls.PARAMETRIZES):
            return QuantizedLayer.make_float(self, name)
        return view_of(self.matrix(name), encoding)

    def __setattr__(self, name: str, value: Any) -> None:
        encoding = self.__dict__.get("encodings", {}).get(name)
        if encoding is None:
            return super().__setattr__(name, value)
        if _is_guard(value):  # torch.func.functional_call assigns every entry of a state dict
            return None
        if isinstance(value, WeightView) and value.is_plain_weight and value.encoding.axes == encoding.axes:
            # `head.weight = embedding.weight` ties the two by sharing parts
            for layer in self._shallow_copies():
                layer.hold(name, value.encoding, value.matrix.parts)  # type: ignore[arg-type]
            return None
        if isinstance(value, WeightView) and value.parent is None and value.float_form is not None:
            value = value.float_form
        elif isinstance(value, LazyTensor):
            value = nn.Parameter(value.materialize().contiguous(), value.requires_grad)
        if not (value is None or isinstance(value, nn.Parameter)):
            raise TypeError(f"cannot assign a {type(value).__name__} as parameter {name!r}: wrap it in nn.Parameter")
        for layer in self._shallow_copies():
            layer.hold_float(name, value)

    def _shallow_copies(self) -> list["QuantizedLayer"]:
        """Returns this layer and its `copy.copy` copies, which share one table of parameters as float layers do."""
        same = (layer for layer in editing.live_layers() if layer._parameters is self._parameters)
        return [self, *(layer for layer in same if layer is not self and isinstance(layer, QuantizedLayer))]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._bound.clear()
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """Adds a guard, one int8 scalar, under each quantized weight's own name.

        Loading the result into a float model then raises on its shape. Most loaders let a missing weight pass, and
        leave it random. There is no guard for callers that want the parameters themselves, nor in a model that is yet
        to be loaded, nor in a PEFT adapter, which may be meant for a float base.
        """
        for name in () if keep_vars or prefix.endswith(PEFT_WRAPPED) else self.encodings:
            if not (codes := getattr(self, part_name(name, "codes"))).is_meta:
                destination[prefix + name] = torch.zeros((), dtype=torch.int8, device=codes.device)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if peft_calls.called_by(peft_calls.SAVES_AN_ADAPTER):  # codes would not fit a base in any other format
            for name, encoding in self.encodings.items():
                for key in (name, *(part_name(name, part) for part in encoding.layout)):
                    destination.pop(prefix + key, None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._bound.clear()
        for name, encoding in self.encodings.items():
            given = state_dict.get(prefix + name)
            if _is_guard(given):
                del state_dict[prefix + name]
            elif given is not None and given.shape == encoding.shape:  # float values, which are an edit like any other
                getattr(self, name).make_float()
                return self._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        return super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = {name: dict(state[name]) for name in ("encodings", "_operator_arguments")}
        nn.Module.__setstate__(self, state | own | {"_bound": {}})
        self._register()
        if peft_calls.called_by(peft_calls.TRAINS_A_COPY):
            for name in list(self.encodings):
                QuantizedLayer.make_float(self, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Tells pickle and deepcopy to rebuild the class from its bases, since it is made at run time."""
        return _blank_layer, (self.float_class, self.behaviour), {**self.__getstate__(), "_bound": None}

    def _get_name(self) -> str:
        return f"Quantized{self.float_class.__name__}"

    def extra_repr(self) -> str:
        formats = (f"{name}={encoding.format.name}" for name, encoding in self.encodings.items())
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


@cache
def quantized_class(float_class: type[nn.Module], behaviour: type[QuantizedLayer]) -> type[QuantizedLayer]:
    """Returns a class that derives from both `float_class` and `behaviour`, such as QuantizedEmbedding.

    A model's own subclass, such as an embedding that scales its output, comes first among the bases. Its forward then
    still runs, and its `super().forward` reaches the kernel. The class keeps its name, because transformers and
    accelerate select modules by name.
    """
    bases: tuple[type, ...]
    if behaviour is QuantizedLayer or behaviour.replaces_forward:
        bases = (behaviour, float_class)
    else:
        bases = (behaviour,) if issubclass(behaviour, float_class) else (float_class, behaviour)

    def start_as_float(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Makes `type(layer)(...)` build a float layer, which is how PEFT makes a convolution's adapter."""
        self.__class__ = float_class
        float_class.__init__(self, *args, **kwargs)

    members = {"float_class": float_class, "behaviour": behaviour, "__module__": float_class.__module__}
    return type(float_class.__name__, bases, members | {"__init__": start_as_float})


def _is_guard(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _blank_layer(float_class: Any, behaviour: Any) -> QuantizedLayer:
    return object.__new__(quantized_class(float_class, behaviour))
