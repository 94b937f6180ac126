"""Iterative PQ inside a training loop that is the user's own."""

from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn

from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.training.stages import Stages
from hfquant.pipeline.in_memory import apply_plan, calibrator, plan_in_memory
from hfquant.targets.recipes import load_recipe

if TYPE_CHECKING:
    from transformers import TrainerCallback, TrainerState

Model = TypeVar("Model", bound=nn.Module)


class IterativePQ(Generic[Model]):
    """Iterative PQ (Stock et al.) for your own training loop: quantizes a model a group of layers at a time.

    A quantized layer's codes stay fixed, while its centroids and scales train along with the rest of the model. They
    are added to the model's parameters here, so create this before the optimizer. Call `begin_epoch` and
    `begin_update` as training goes and `finish` at the end, or give `callback()` to a `transformers.Trainer`.

    Args:
        model: The float model. It is changed in place.
        recipe: A built-in recipe's name, the path of a recipe or of a fairseq configuration, or the mapping that such
            a file would hold. Its `finetune` section must have `stages`. The loss, the learning rate and the
            training data are your loop's, and not the recipe's.
        calibration: The inputs from which each stage's Hessians are computed: a path, a URL, a dataset's id, or an
            iterable of texts, images or batches. It is read when first needed. A text model defaults to built-in text.
        updates: The number of optimizer steps that the stages share equally, in place of the recipe's budget.
        epochs: The same budget, in epochs. Give at most one of `updates` and `epochs`.

    Raises:
        InputError: If the recipe is invalid or has no stages, a stage matches no layer, both budgets are given, or
            the budget is less than the number of stages.
    """

    def __init__(
        self,
        model: Model,
        recipe: str | PathLike[str] | dict[str, Any] = "pq-iterative",
        *,
        calibration: Any = None,
        updates: int | None = None,
        epochs: int | None = None,
    ) -> None:
        settings = load_recipe(recipe).resolved()
        if not settings.get("finetune", {}).get("stages"):
            raise InputError(f"Recipe {settings['name']} has no finetune stages. Start from pq-iterative.")
        if updates is not None or epochs is not None:
            settings["finetune"] |= {"updates": updates, "epochs": epochs}
        chosen = load_recipe(settings)
        assert chosen.finetune is not None
        self._model = model
        self._plan = plan_in_memory(model, chosen)
        self._by_epoch = bool(chosen.finetune.epochs)
        data = partial(calibrator(model, calibration), self._plan.calibration_tokens)
        self._stages = Stages(model, self._plan.jobs, chosen.finetune, data)

    def begin_epoch(self) -> None:
        """Call before each epoch. If the budget is in epochs, it quantizes the stage that is due, if any.

        Raises:
            InputError: If a stage needs calibration data, and that is missing or cannot be read.
        """
        if self._by_epoch:
            self._stages.tick()

    def begin_update(self) -> None:
        """Call before each optimizer step's forward pass. If the budget is in updates, it quantizes any stage due.

        Raises:
            InputError: If a stage needs calibration data, and that is missing or cannot be read.
        """
        if not self._by_epoch:
            self._stages.tick()

    def state_dict(self) -> dict[str, Any]:
        """The state to save beside the model's and the optimizer's, in order to resume training.

        Returns:
            The position in the schedule, and the codes and trainable parts of the quantized weights.
        """
        return self._stages.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes the schedule.

        Args:
            state: What `state_dict` returned, for the same model and recipe.
        """
        self._stages.load_state_dict(state)

    def finish(self) -> Model:
        """Quantizes whatever stages are left, and turns the model into an ordinary quantized one, in place.

        Returns:
            The model that was given, ready to run or save.

        Raises:
            InputError: If a stage needs calibration data, and that is missing or cannot be read.
        """
        weights = self._stages.finish()
        self._plan.float_weights = FloatWeights.in_memory(self._model)
        apply_plan(self._model, self._plan, weights)
        return self._model

    def callback(self) -> "TrainerCallback":
        """Lets a `transformers.Trainer` drive the schedule, in place of `begin_epoch`, `begin_update` and `finish`.

        Returns:
            A callback for the Trainer's `callbacks`. It follows the Trainer's own step and epoch counts, so it
            resumes from the Trainer's checkpoints, and it calls `finish` when training ends.
        """
        from transformers import TrainerCallback

        scheduler = self

        class Callback(TrainerCallback):
            def on_step_begin(self, args: object, state: "TrainerState", control: object, **kwargs: object) -> None:
                scheduler._stages.elapsed = int(state.epoch or 0) if scheduler._by_epoch else state.global_step
                scheduler._stages.tick()

            def on_train_end(self, args: object, state: "TrainerState", control: object, **kwargs: object) -> None:
                scheduler.finish()

        return Callback()
