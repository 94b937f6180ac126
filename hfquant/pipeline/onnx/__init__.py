"""`--to onnx`: everything around the graph, which `exports.onnx` makes.

`build` converts a float model by a `plan`, and `export` a finished checkpoint. Both write through `repo`, which keeps a
graph only if it passes `check`. `session` runs the file for the card's figures, and `usage` has the card's snippets.
"""

from hfquant.errors import optional_package

for _package in ("onnx", "onnx_ir", "onnxruntime", "onnxscript"):
    optional_package(_package, "onnx")
