"""Takes each call of a model to the engine, or hands it to the model's own code."""

import inspect
import logging
import threading
import warnings
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedModel

from hfquant.engine import understanding
from hfquant.engine.errors import HookedError, UnsupportedError
from hfquant.engine.families import runner_class_for
from hfquant.engine.program import why_no_kernels
from hfquant.engine.runner import Runner
from hfquant.engine.snapshot import Snapshot, watched_modules

_probing = ContextVar("probing", default=False)
# It warns that a recurrent layer's plain code is slow, which is of no concern when only a probe runs that code.
KERNELS_LOG = logging.getLogger("transformers.integrations.hub_kernels")


class Verdict(NamedTuple):
    """The result of examining a model: a runner, or the reason for a refusal. It is valid while `snapshot` holds."""

    snapshot: Snapshot
    runner: Runner | None
    arguments: frozenset[str] = frozenset()  # the names of the arguments that the runner takes
    refusal: str = ""
    is_hooked: bool = False  # whether a hook is the cause of the refusal


class StandIn:
    """Takes the place of a method on one model, and looks like that method to code that inspects it."""

    # accelerate copies the `__dict__` of a method that it wraps, so the state is kept out of that.
    __slots__ = ("__dict__", "__weakref__", "model")
    method: ClassVar[str]

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Any:
        """The model's own method. `inspect.signature` follows this."""
        return getattr(type(self.model), self.method).__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__globals__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The constructor's arguments after the model, from which a copy of the model rebuilds this stand-in."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, *self.arguments)


class EngineForward(StandIn):
    """Stands in for a model's `forward`. It builds a runner at the first call, and after any change to the model."""

    __slots__ = ("_before_hooks", "_has_warned", "_lock", "last_refusal", "settings", "verdict")
    method = "forward"

    def __init__(self, model: PreTrainedModel, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.verdict: Verdict | None = None
        self._before_hooks: Verdict | None = None  # the last good verdict, to reuse once hooks are removed
        self.last_refusal: str | None = None  # why the latest call took the plain layers, if it did
        self._lock, self._has_warned = threading.Lock(), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or _probing.get()):
            try:
                result = self._run(args, kwargs)
                self.last_refusal = None
                return result
            except UnsupportedError as error:
                self.last_refusal = str(error)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self._require_inference()
        except UnsupportedError:
            if self.verdict is not None and not self.verdict.snapshot.holds():
                self.verdict = self._before_hooks = None  # a stale verdict would keep replaced weights in memory
            raise
        verdict = self.current_verdict()
        if verdict.runner is None:
            raise UnsupportedError(verdict.refusal)

        arguments, config = self._by_name(args, kwargs), self.model.config
        for flag in understanding.OUTPUT_FLAGS:
            if arguments.pop(flag, None) or getattr(config, flag, False):
                raise UnsupportedError(f"{flag} is set. Leave it out")
        if config.output_hidden_states and kwargs.get("output_hidden_states", True) is None:  # families differ in this
            raise UnsupportedError("output_hidden_states is None in the call, and set in the config")
        return_dict = arguments.pop("return_dict", getattr(config, "return_dict", True))
        if unknown := arguments.keys() - verdict.arguments:
            raise UnsupportedError(f"the engine does not take the argument {min(unknown)}")
        result = verdict.runner(**arguments)
        return result if return_dict else verdict.runner.as_tuple(result)

    def _require_inference(self) -> None:
        require_plain_inference()
        if self.model.training:
            raise UnsupportedError("the model is in training mode. Call model.eval()")
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.model.parameters()):
            self._warn_of_gradients()
            raise UnsupportedError("gradients are on. Call it under torch.no_grad()")

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the call's arguments that are not None, by name."""
        named = dict(zip(self._positional_names(), args, strict=False)) if args else {}
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise UnsupportedError("its arguments do not fit")  # the model's own code then raises the usual error
        named = {name: value for name, value in (named | kwargs).items() if value is not None}
        if "past_key_values" in named and "cache" not in named:
            named["cache"] = named.pop("past_key_values")
        return named

    def _positional_names(self) -> tuple[str, ...]:
        code = inspect.unwrap(type(self.model).forward).__code__
        return code.co_varnames[1 : code.co_argcount]

    def _warn_of_gradients(self) -> None:
        if not self._has_warned and self.model.device.type == "cpu":
            for module in self.model.modules():  # the base model inside is about to be called too
                if isinstance(forward := vars(module).get("forward"), EngineForward):
                    forward._has_warned = True
            warnings.warn(
                "Gradients are on, so hfquant runs this model layer by layer. For its faster engine, call the model "
                "under torch.no_grad() or torch.inference_mode(), or call model.requires_grad_(False) once.",
                stacklevel=2,
            )

    def current_verdict(self) -> Verdict:
        if (verdict := self.verdict) is None or not verdict.snapshot.holds():
            with self._lock:
                if self.verdict is verdict or self.verdict is None:
                    self.verdict = self._next_verdict()
                verdict = self.verdict
        return verdict

    def _next_verdict(self) -> Verdict:
        """Examines the model, or reuses the verdict from before a temporary hook, since an examination is slow."""
        earlier = self.verdict if self.verdict and self.verdict.runner else self._before_hooks
        verdict = earlier if earlier and earlier.snapshot.holds() else self._examine()
        self._before_hooks = earlier if verdict.is_hooked else None
        return verdict

    @torch.no_grad()
    def _examine(self) -> Verdict:
        model, probing = self.model, _probing.set(True)
        KERNELS_LOG.addFilter(outside_probes := lambda _: not _probing.get())
        try:
            if reason := why_no_kernels():
                raise UnsupportedError(reason)
            modules = watched_modules(model, ())
            understanding.require_cpu_float32(modules)
            understanding.require_settings(model, self.settings)
            for module in modules.values():  # a language model inside has a config of its own
                if isinstance(inner := vars(module).get("forward"), EngineForward):
                    understanding.require_settings(inner.model, inner.settings)
            understanding.require_no_hooks(modules, lambda forward: isinstance(forward, EngineForward))
            attributes = understanding.require_stock_modules(model)
            understanding.require_stock_code(modules)
            runner = runner_class_for(model)(model)
            if (miniature := runner.miniature()) is None:
                understanding.require_agreement(runner, self.__wrapped__)
            else:
                understanding.require_agreement(type(runner)(miniature), miniature.forward)
            snapshot = Snapshot(model, runner.delegated, attributes)
            return Verdict(snapshot, runner, runner.arguments)
        except UnsupportedError as error:
            return Verdict(Snapshot(model), None, refusal=str(error), is_hooked=isinstance(error, HookedError))
        except Exception as error:  # a release of transformers has reshaped the model, and its own code still runs
            return Verdict(Snapshot(model), None, refusal=f"it could not read the model ({error!r})")
        finally:
            KERNELS_LOG.removeFilter(outside_probes)
            _probing.reset(probing)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.settings,)


def require_plain_inference() -> None:
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        raise UnsupportedError("the call is being traced")
    if torch.autograd.forward_ad._current_level >= 0:
        raise UnsupportedError("forward-mode gradients are on")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("autocast is on. Call the model outside it")
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        mode = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()][-1]
        if type(mode).__name__ == "DeviceContext":
            raise UnsupportedError("torch has a default device set. Call torch.set_default_device(None)")
        raise UnsupportedError(f"the mode {type(mode).__name__} is on. Call the model outside it")
