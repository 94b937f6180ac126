"""The QDQ rewrite, on tiny convolutional networks, run by ONNX Runtime."""

from collections import Counter
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import tiny
import torch
import transformers as tf
from torch import nn

from hfquant.errors import InputError
from hfquant.targets.onnx.graph.qdq import to_qdq
from hfquant.targets.onnx.graph.qdq_plan import plan_integers
from hfquant.targets.onnx.graph.qdq_statistics import _patches

# Rounding to 255 steps over ±4 deviations adds noise of 8 / 255 / sqrt(12) = 0.9%. A path through these networks meets
# at most 25 roundings of weights and activations, whose errors add in quadrature.
BOUND = 0.009 * 25**0.5
FLOAT_OPS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm"}
INTEGER_OPS = {"QLinearConv", "QGemm"}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        output = self.model(pixel_values)
        return output if isinstance(output, tuple | torch.Tensor) else output.logits


class Mobile(nn.Module):
    """MobileNetV2's inverted residual, with inputs large enough for ReLU6 to clip, and one dead channel."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2, 1)
        depthwise = nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        self.block = nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(32, 8, 1))
        self.head = nn.Linear(8, 16)
        self.block[0].weight.data *= 40
        self.block[0].weight.data[0] *= 1e-12
        self.block[0].bias.data[0] = 3

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))


class Tangled(nn.Module):
    """Odd and grouped channels of very unequal sizes, a shared weight, and tensors that float nodes read too."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 9, (3, 2), (2, 1), (1, 2), dilation=(1, 2), bias=False)
        self.grouped, self.shared = nn.Conv2d(9, 9, 3, padding=1, groups=3), nn.Conv2d(9, 9, 1)
        self.head = nn.Linear(9 * 4, 16)
        sizes = torch.logspace(-1, 1, 9)
        self.first.weight.data *= sizes.view(9, 1, 1, 1)
        self.grouped.weight.data /= sizes.view(3, 3).repeat_interleave(3, 0)[..., None, None]

    def forward(self, x):
        first = self.first(x)
        grouped = self.grouped(first.relu()).relu()
        last = self.shared(self.shared(grouped).clamp(-0.1, 0.1) + grouped)
        return self.head(nn.functional.avg_pool2d(last, (8, 17)).flatten(1)), first, grouped


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 16}
    config = tf.ConvNextConfig(**sizes, layer_scale_init_value=1.0, initializer_range=0.1)
    return tf.ConvNextForImageClassification(config)


MODELS = {"resnet": lambda: tiny.build("resnet"), "mobile": Mobile, "tangled": Tangled, "convnext": convnext}


def images(count, seed):
    pixels = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return {"pixel_values": nn.functional.interpolate(pixels, 32, mode="bilinear").numpy()}


CALIBRATION, UNSEEN = [images(16, seed) for seed in range(1, 5)], images(6, 0)


@cache
def exported(kind):
    """The float graph, and the names of its weights."""
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    program = torch.onnx.export(
        Logits(model).eval(),
        (torch.from_numpy(UNSEEN["pixel_values"]),),
        dynamic_shapes=({0: "batch"},),
        opset_version=20,
        dynamo=True,
        verbose=False,
    )
    return program.model_proto, {name for name, weight in model.named_parameters() if weight.ndim > 1}


def float_graph(kind):
    return ir.from_proto(exported(kind)[0])


@cache
def quantized(kind, *skipped):
    model = float_graph(kind)
    return model, to_qdq(model, exported(kind)[1] - set(skipped), CALIBRATION)


def session(model, fuse=True, save_to=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.optimized_model_filepath = 1, 3, str(save_to)
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def fused_graph(model, folder):
    session(model, save_to=folder / "fused.onnx")
    return ir.load(folder / "fused.onnx").graph


def assert_close_to_float(kind, model, fuse=True):
    source, result = session(float_graph(kind)), session(model, fuse)
    names = [output.name for output in source.get_outputs()]
    assert [output.name for output in result.get_outputs()] == names
    for found, expected in zip(result.run(names, UNSEEN), source.run(names, UNSEEN), strict=True):
        assert 0 < tiny.error(torch.tensor(found), torch.tensor(expected)) < BOUND


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_outputs_stay_close_to_float(kind, fuse):
    assert_close_to_float(kind, quantized(kind)[0], fuse)


@pytest.mark.parametrize("kind", MODELS)
def test_no_float_product_is_left_and_no_pair_of_codes_can_saturate(kind, tmp_path):
    graph = fused_graph(quantized(kind)[0], tmp_path)
    assert not FLOAT_OPS & {node.op_type for node in graph}
    products = [node for node in graph if node.op_type in INTEGER_OPS]
    assert len(products) == sum(node.op_type in FLOAT_OPS for node in float_graph(kind).graph)
    for node in products:
        codes = node.inputs[3].const_value.numpy()
        assert codes.dtype == np.int8
        rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1).astype(int)  # [outputs, taps * channels]
        pairs = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(len(rows), -1, 2)
        assert 255 * pairs.clip(min=0).sum(2).max() < 2**15
        assert 255 * pairs.clip(max=0).sum(2).min() >= -(2**15)
        assert np.abs(rows).max() > 64  # finer than the 7 bits that are always safe


@pytest.mark.parametrize("kind", ["resnet", "mobile"])
def test_a_whole_network_runs_on_integers(kind, tmp_path):
    counts = Counter(node.op_type for node in fused_graph(quantized(kind)[0], tmp_path))
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 0)
    assert counts["QLinearAdd"] and counts["QLinearGlobalAveragePool"]


@pytest.mark.parametrize("kind", ["resnet", "mobile", "tangled"])
def test_layers_have_their_parameters_names(kind):
    model, layers = quantized(kind)
    assert sorted(layer.name for layer in layers) == sorted(exported(kind)[1])
    assert all(0 < layer.error < BOUND and layer.bytes > layer.weights for layer in layers)
    assert not {f"model.{layer.name}" for layer in layers} & set(model.graph.initializers)


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [
        ("resnet", "resnet.embedder.embedder.convolution.weight"),
        ("resnet", "resnet.encoder.stages.0.layers.0.layer.1.convolution.weight"),
        ("resnet", "classifier.1.weight"),
        ("mobile", "block.2.weight"),
        ("mobile", "block.4.weight"),
    ],
)
def test_a_skipped_weight_stays_float_even_in_the_runtime(kind, skipped, tmp_path):
    model, layers = quantized(kind, skipped)
    assert {layer.name for layer in layers} == exported(kind)[1] - {skipped}
    kept, source = (each.graph.initializers[f"model.{skipped}"].const_value for each in (model, float_graph(kind)))
    assert np.array_equal(kept.numpy(), source.numpy())
    assert sum(node.op_type in INTEGER_OPS for node in fused_graph(model, tmp_path)) == len(layers)
    assert_close_to_float(kind, model)


def test_without_weights_nothing_changes():
    model, layers = quantized("mobile", *exported("mobile")[1])
    assert layers == []
    assert ir.to_proto(model) == ir.to_proto(float_graph("mobile"))


@pytest.mark.parametrize("kind", ["resnet", "mobile"])
def test_an_image_gives_the_same_result_alone_and_in_a_batch(kind):
    run = session(quantized(kind)[0]).run
    alone = [run(None, {"pixel_values": image[None]})[0] for image in UNSEEN["pixel_values"]]
    assert np.array_equal(np.concatenate(alone), run(None, UNSEEN)[0])


def test_gptq_sees_the_windows_that_the_convolution_reads():
    model = float_graph("tangled")
    product = plan_integers(model.graph, {"first.weight"}).products[0]
    image = UNSEEN["pixel_values"][:1, :, :9, :8]
    weight = torch.tensor(product.weight)
    expected = nn.functional.conv2d(torch.tensor(image), weight, None, (2, 1), (1, 2), (1, 2))[0].flatten(1)
    patches = torch.tensor(_patches(product, image, np.random.default_rng(0)))
    torch.testing.assert_close(weight.movedim(1, -1).flatten(1) @ patches.T, expected)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "needs calibration data"), ([{"pixel_values": UNSEEN["pixel_values"] * np.nan}], "not finite")],
)
def test_unusable_calibration_data_is_refused(batches, message):
    with pytest.raises(InputError, match=message):
        to_qdq(float_graph("mobile"), exported("mobile")[1], batches)
