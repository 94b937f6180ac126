"""Language models that also take images, such as SmolVLM, LLaVA and Gemma 3."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant.common.progress import log, track
from hfquant.data import Reader
from hfquant.data.images.drawings import drawn_images
from hfquant.data.images.pictures import Picture, pictures_in
from hfquant.data.samples import Sample, Samples, counted
from hfquant.errors import HfquantError, InputError
from hfquant.tasks.base import Batch, Workload, is_ready
from hfquant.tasks.inputs.media import read_image
from hfquant.tasks.inputs.modalities import Inputs, Processor
from hfquant.tasks.language.causal import CausalLanguage, generate
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.multimodal.base import Multimodal
from hfquant.tasks.outputs import Outputs, token_losses

QUESTIONS = (  # asked in turn about images that come with no prompt
    "Describe this image in detail.",
    "What can you see in this picture, and what colours does it have?",
    "Describe the image, and read out any writing in it.",
)
ANSWER_TOKENS = 32
LONGEST_SIDE = 512  # pixels
LONGEST_PROMPT = 2000  # characters
TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")  # SmolVLM makes 17 tiles of an image
TOKENS_PER_IMAGE, MOST_CALIBRATION_IMAGES = 1024, 64


class Questions(Inputs):
    """Encodes an image with a question about it, through the processor's chat template."""

    modality, unit, loader = "image", "images", "AutoProcessor"

    def load(self) -> Processor:
        processor = super().load()
        if not hasattr(processor, "image_processor"):  # with no processor's files, it is the tokenizer
            return None
        _question(processor, drawn_images("probe", 1).items[0])  # some take other arguments, or lack a package
        return processor

    def _encode(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        (sample,) = samples
        try:
            return _question(self.processor, sample)
        except ValueError as error:
            raise InputError(f"The model's processor refuses {self.describe(sample)} or its prompt: {error}") from None


def _question(processor: Processor, sample: Sample) -> dict[str, Tensor]:
    prompt = (getattr(sample, "prompt", None) or QUESTIONS[0])[:LONGEST_PROMPT]
    image = read_image(sample.value)
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    options = {name: False for name in TILING_SWITCHES if hasattr(processor.image_processor, name)}
    if processor.chat_template:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    else:
        text = _placeholder(processor) + prompt
    if (start := processor.tokenizer.bos_token) and text.startswith(start):
        options["add_special_tokens"] = False
    arguments = dict(processor(text=[text], images=[image], return_tensors="pt", **options))
    arguments.pop("labels", None)
    return arguments


def _placeholder(processor: Processor) -> str:
    """Returns the token that marks the image's place in a prompt, or "" if the processor has none."""
    return str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", None) or "")


class VisionLanguage(Multimodal, CausalLanguage):
    name = "vision-language generation"
    pipeline_tag = "image-text-to-text"
    reads_prompts = True
    evaluated_images = 16

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.most_drawn = {"probe": 8, "calibration": 16}
        self.images = Questions(model, inputs.client)
        self.text_task = CausalLanguage(model, inputs)

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        # A class for the language model alone may keep the config of the whole.
        takes_images = "image" in getattr(model, "input_modalities", ()) or hasattr(model, "get_image_features")
        has_tower = getattr(getattr(model, "config", None), "vision_config", None) is not None
        return CausalLanguage.fits(model, modules) and takes_images and has_tower

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        samples = super().read(reader, data, splits)
        if cut := sum(len(picture.prompt or "") > LONGEST_PROMPT for picture in pictures_in(samples)):
            log.warning(
                "In %s, the text of %s is cut to %d characters.", samples.name, counted(cut, "prompt"), LONGEST_PROMPT
            )
        return samples

    def images_within(self, tokens: int) -> int:
        return min(max(2, tokens // TOKENS_PER_IMAGE), MOST_CALIBRATION_IMAGES)

    def encode_images(self, images: Samples) -> Iterator[Batch]:
        for number, sample in enumerate(images.items):
            if isinstance(sample, Picture):
                asked = replace(sample, prompt=sample.prompt or QUESTIONS[number % len(QUESTIONS)])
                yield Batch(self.images.encode([asked]), samples=[asked])
            elif isinstance(sample.value, Mapping) and "input_ids" in sample.value:
                yield Batch({name: value for name, value in sample.value.items() if name != "labels"})
            else:
                raise InputError("A batch of pixels needs its input_ids. Pass images, or what the processor returns.")

    def image_batches(self, images: Samples, model: PreTrainedModel) -> list[Batch]:
        """Batches each image with its question and the float model's answer. Ready-made batches stay as given."""
        if is_ready(images):
            return super().image_batches(images, model)
        questions = track(self.encode_images(images), "Answering questions about images", len(images))
        try:
            return [self._teacher_forced(batch, model) for batch in questions]
        except HfquantError:
            raise
        except Exception as error:  # the model's own code, which may need more than an image and a question
            if not images.built_in:
                raise
            self.images.processor, self.images.missing = None, f"the source raises {type(error).__name__} on one"
            log.warning("The model could not answer a question about an image (%r), so only text is used.", error)
            return []

    def _answer(self, model: PreTrainedModel, question: Batch, tokens: int) -> Tensor:
        """Returns the greedy answer's ids, as [1, at most `tokens`]."""
        ids = generate(model, question, tokens, exactly=False, return_dict_in_generate=False)
        return ids[:, question.arguments["input_ids"].shape[1] :].cpu()

    def _teacher_forced(self, question: Batch, model: PreTrainedModel) -> Batch:
        """Appends the float model's answer, so that both models predict the same tokens."""
        answer, shape = self._answer(model, question, ANSWER_TOKENS), question.arguments["input_ids"].shape
        # Fed back in, a placeholder would stand for an image that is not there, so the answer ends at the first.
        placeholders = [getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        ends = [place + 1 for place, token in enumerate(answer[0].tolist()) if token in placeholders]
        answer = answer[:, : min(ends, default=ANSWER_TOKENS)]
        arguments, fed = dict(question.arguments), answer[:, :-1]
        for name, tensor in question.arguments.items():
            if name == "input_ids":
                arguments[name] = torch.cat([tensor, fed], 1)
            elif name.endswith(("attention_mask", "token_type_ids")) and tensor.shape[:2] == shape:
                # The answer is masked and typed as the prompt's last token is, which is text.
                more = tensor[:, -1:].repeat_interleave(fed.shape[1], 1)
                if name == "token_type_ids" and self.config.model_type == "paligemma":
                    more = torch.ones_like(more)  # its prompt's type lets a token see those after it
                arguments[name] = torch.cat([tensor, more], 1)
        return replace(question, arguments=arguments, extras={"answer": answer[0]})

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        if (answer := batch.extras.get("answer")) is not None:
            options = {"logits_to_keep": len(answer)} if "logits_to_keep" in self.accepts else {}
            return Outputs(logits=batch.run(model, use_cache=False, **options).logits[0, -len(answer) :].float())
        outputs, image_token = self.text_task.outputs(model, batch), getattr(self.config, "image_token_id", None)
        if "pixel_values" not in batch.arguments or image_token is None:
            return outputs
        assert outputs.logits is not None and outputs.targets is not None
        is_text = outputs.targets != image_token  # no model is trained to predict an image's placeholders
        return Outputs(logits=outputs.logits[is_text], targets=outputs.targets[is_text])

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        if "answer" in batch.extras and outputs.logits is not None:
            return token_losses(outputs.logits, batch.extras["answer"]).mean()
        return super().loss(outputs, batch)

    def image_notes(self, images: Samples) -> tuple[str, ...]:
        how = (
            f"On images, fidelity is that of the first {ANSWER_TOKENS} tokens of the source's own answers. Each image "
            f"is at most {LONGEST_SIDE} pixels a side, with the processor's tiling off where it has a switch. "
            "Speed is on text alone."
        )
        return (*super().image_notes(images), *([] if is_ready(images) else [how]))

    def why_unmeasurable(self, samples: Samples) -> str:
        reason = "On images, the model is compared with its source's answers. For perplexity, give --eval-data text."
        return "" if self.own_texts(samples) else reason

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        return self.text_task.scores(model, self.own_texts(samples))

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        found = []
        if self.images.processor is not None:
            for question in self.encode_images(drawn_images("probe", 3)):
                (drawing,) = pictures_in(Samples("", question.samples))
                ids = self._answer(model, question, ANSWER_TOKENS)[0]
                answer = self.images.processor.tokenizer.decode(ids, skip_special_tokens=True).strip()
                found.append((f"[A drawing of {drawing.captions[0]}] {drawing.prompt}", answer))
        return found or self.text_task.examples(model, samples)

    def workloads(self, samples: Samples | None) -> list[Workload]:
        return self.text_task.workloads(self.texts_of(samples, "probe") if samples else None)

    def usage(self) -> tuple[list[str], list[str]]:
        if (processor := self.images.processor) is None:
            return self.text_task.usage()
        if processor.chat_template:
            feed = [
                'content = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]',
                "inputs = processor.apply_chat_template(",
                '    [{"role": "user", "content": content}],',
                '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
                ")",
            ]
        else:
            prompt = f"{_placeholder(processor)}Describe this image."
            feed = [f'inputs = processor(text={prompt!r}, images=image, return_tensors="pt")']
        return ["from PIL import Image", "from transformers import AutoProcessor"], [
            "processor = AutoProcessor.from_pretrained(model_id)",
            'image = Image.new("RGB", (640, 480), "red")  # or Image.open("photo.jpg")',
            *feed,
            "ids = model.generate(**inputs, max_new_tokens=20)",
            'print(processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
