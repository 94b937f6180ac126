"""The quantized graph of tiny encoders, run in ONNX Runtime against the float model."""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import tiny
import torch

from hfquant.data import built_in_text
from hfquant.formats import Matrix
from hfquant.formats.static import PAIR_LIMIT
from hfquant.formats.uniform_int4 import UniformInt4
from hfquant.targets.onnx.graph import fragile, int10, write
from hfquant.targets.onnx.graph.edit import Editor
from hfquant.targets.onnx.graph.observe import observe_inputs
from hfquant.tasks import task_for

# A product's relative error: 7.5-bit weights and 8-bit inputs, each under a peak of 4 sigma.
PRODUCT_ERROR = ((4 / 90) ** 2 / 12 + (4 / 127) ** 2 / 12) ** 0.5
pytestmark = pytest.mark.usefixtures("no_gradients")


def lively(kind):
    """Every layer changes its input by about that input's size, so that a wrong one shows."""
    model = tiny.build(kind)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(0, module.in_features**-0.5)
    return model


def export(model, folder, weights):
    path = folder / "onnx" / "model.onnx"
    task = task_for(model, tiny.save(model, folder))
    batches = task.calibration_batches(built_in_text("calibration"), model, 4096) if task.inputs.reads_text else []
    return path, write.write_onnx(model, task, weights, batches, path)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    inputs.setdefault("token_type_ids", torch.zeros_like(next(iter(inputs.values()))))
    return torch.from_numpy(session.run(None, {x.name: inputs[x.name].numpy() for x in session.get_inputs()})[0])


def texts(batch, length):
    lengths = torch.linspace(length, 1, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(5, tiny.VOCABULARY, (batch, length)) * mask, "attention_mask": mask}


@pytest.fixture(scope="module")
def in_int8(tmp_path_factory):
    @cache
    def convert(kind):
        model = lively(kind)
        return model, *export(model, tmp_path_factory.mktemp(kind), all_dynamic(model))

    return convert


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 2), (5, 64)])
def test_any_batch_length_and_padding(in_int8, shape):
    (model, path, _), inputs = in_int8("bert"), texts(*shape)
    assert 0 < tiny.error(run(path, **inputs), model(**inputs)[0]) < 12**0.5 * PRODUCT_ERROR


def test_an_image_encoder_leaves_its_convolution_in_float(in_int8):
    model, path, layers = in_int8("vit")
    assert tiny.error(run(path, **tiny.inputs(model)), tiny.output(model)) < 12**0.5 * PRODUCT_ERROR
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert {layer.name for layer in layers} == linear


def test_a_text_does_not_depend_on_what_is_beside_it(in_int8):
    (_, path, _), inputs = in_int8("bert"), texts(4, 20)
    assert torch.equal(run(path, **inputs)[:1], run(path, **{name: x[:1] for name, x in inputs.items()}))


def steps_of_products(path):
    return [node.input[2] for node in onnx.load(path).graph.node if node.op_type == "MatMulIntegerToFloat"]


def test_only_the_inputs_from_a_norm_have_fixed_steps(in_int8):
    is_fixed = [step != "input_step" for step in steps_of_products(in_int8("bert")[1])]
    assert is_fixed == 2 * [True, True, True, False, True, False]  # Q, K, V, their output, and the MLP's two


def test_a_norm_whose_tokens_differ_widely_keeps_a_step_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr(fragile, "LEAST_COSINE", -1)  # or the layer would be spared, and have no step at all
    model = lively("bert")
    model.embeddings.LayerNorm.weight[3] = 100
    model.embeddings.word_embeddings.weight[:, 3] = model.embeddings.token_type_embeddings.weight[:, 3] = 0
    model.embeddings.position_embeddings.weight[:, 3] = 0
    model.embeddings.position_embeddings.weight[0, 3] = 1  # a massive activation, at the first token alone
    path, _ = export(model, tmp_path, {"encoder.layer.0.attention.self.query.weight": "dynamic"})
    assert steps_of_products(path) == ["input_step"]


def all_dynamic(model):
    return {name: "dynamic" for name, weight in model.named_parameters() if weight.ndim > 1}


def test_an_outsized_channel_does_not_set_the_step_of_the_others(tmp_path):
    model, inputs = lively("bert"), texts(4, 20)
    layer = model.encoder.layer[1]
    norm, dense = layer.attention.output.LayerNorm, layer.intermediate.dense
    norm.bias[3], dense.weight[:, 3], layer.output.LayerNorm.weight[3] = 400, 0, 0  # the channel has no other effect
    layer.output.dense.bias[3] = -400
    path, _ = export(model, tmp_path, {"encoder.layer.1.intermediate.dense.weight": "dynamic"})
    # Unscaled, it would rotate into values of 400 / sqrt(32), whose step gives the other channels an error of 16%.
    assert tiny.error(run(path, **inputs), model(**inputs)[0]) < 0.16 / 4


def test_only_the_layer_whose_noise_ruins_tokens_is_spared(tmp_path):
    model = lively("bert")
    task = task_for(model, tiny.save(model, tmp_path))
    batches = task.calibration_batches(built_in_text("calibration"), model, 1024)
    assert not observe_inputs(model, task, set(all_dynamic(model)), batches).fragile
    # Two equal channels, read with large weights that cancel: only their noise gets through.
    up, down = model.encoder.layer[0].intermediate.dense, model.encoder.layer[0].output.dense
    up.weight[1], up.bias[1] = up.weight[0], up.bias[0]
    large = 1000 * torch.randn(len(down.weight))
    down.weight[:, 0], down.weight[:, 1] = large, -large
    observed = observe_inputs(model, task, set(all_dynamic(model)), batches)
    assert observed.fragile == {"encoder.layer.0.output.dense.weight"} and not observed.ranges


def test_spared_layers_and_their_tables_have_ten_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(fragile.NoisyEncoder, "keeps_tokens", lambda self, ranges: False)
    monkeypatch.setattr(fragile.NoisyEncoder, "fragile_layers", lambda self: set(self.layers))
    model, inputs = lively("bert"), texts(3, 9)
    model.encoder.layer[0].attention.output.LayerNorm.bias[3] = 20  # so that one layer has gains
    path, layers = export(model, tmp_path, all_dynamic(model))
    assert {layer.format for layer in layers} == {"int10"} and not steps_of_products(path)
    assert 0 < tiny.error(run(path, **inputs), model(**inputs)[0]) < 15**0.5 * 4 / 511 / 12**0.5  # of 15 matrices


@pytest.mark.parametrize("columns", [1, 6, 8])
def test_every_ten_bit_code_is_unpacked(columns):
    codes = (torch.arange(1023.0 * columns) % 1023 - 511).view(3, 341, columns)
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 20}, name="unpack")
    editor, (high, low) = Editor(graph), int10.pack(codes.flatten(0, 1))
    parts = editor.constant("high", high.unflatten(0, (3, -1))), editor.constant("low", low.unflatten(0, (3, -1)))
    graph.outputs.append(int10.unpack(editor, *parts, columns))
    graph.extend(editor.pending)
    session = onnxruntime.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    assert np.array_equal(session.run(None, {})[0], codes.numpy())


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_stays_hidden_however_high_its_keys_score(tmp_path, side):
    model, inputs = lively("bert"), texts(4, 12)
    model.encoder.layer[0].attention.self.key.weight *= 100  # scores then differ by hundreds
    inputs = {name: x.flip(1) if side == "left" else x for name, x in inputs.items()}
    path, _ = export(model, tmp_path, {})
    assert tiny.error(run(path, **inputs), model(**inputs)[0]) < 1e-4  # float32's error in scores of that size


def test_no_pair_of_codes_can_saturate(in_int8):
    graph = onnx.load(in_int8("bert")[1]).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    codes = [stored[node.input[1]].astype(int) for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(codes) == 12 and max(np.abs(one[::2] + one[1::2]).max() for one in codes) <= PAIR_LIMIT


def test_the_file_holds_only_built_in_operators_and_no_paths(in_int8):
    path = in_int8("bert")[1]
    saved = onnx.load(path)
    assert not saved.functions and {node.domain for node in saved.graph.node} == {"", "com.microsoft"}
    assert [node.op_type for node in saved.graph.node].count("MultiHeadAttention") == 2
    assert b"site-packages" not in path.read_bytes() and b".py" not in path.read_bytes()


def test_int4_keeps_its_codes_and_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "LARGEST_FILE", 0)
    model, name = lively("bert"), "encoder.layer.1.output.dense.weight"  # of 136 columns, so its last group is short
    parts = {"codes": torch.randint(256, (64, 68), dtype=torch.uint8), "scale": torch.rand(64, 3) / 20}
    matrix = Matrix(UniformInt4(), 64, 136, parts)
    path, layers = export(model, tmp_path, {name: matrix})
    model.get_parameter(name).copy_(matrix.decode())
    inputs = texts(3, 9)
    assert [layer.format for layer in layers] == ["int4-uniform"] and path.with_name("model.onnx_data").is_file()
    assert tiny.error(run(path, **inputs), model(**inputs)[0]) < 4 / 127 / 12**0.5  # the rounding of its inputs
