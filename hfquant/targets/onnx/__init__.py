"""An encoder as a graph for ONNX Runtime, in a repo that transformers.js, sentence-transformers and fastembed load."""

from hfquant.targets import About

ABOUT = About(
    "ONNX", default_recipe="int8-dynamic", exports=True, packages=("onnx", "onnx_ir", "onnxruntime", "onnxscript")
)

GRAPH = "onnx/model.onnx"
GRAPH_DATA = f"{GRAPH}_data"  # the weights of a graph that is too large for one file
GRAPH_COPY = "onnx/model_quantized.onnx"  # the same bytes, under the name that transformers.js looks for in a browser
