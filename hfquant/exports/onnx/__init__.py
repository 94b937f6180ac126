"""ONNX files for ONNX Runtime and the clients that are built on it. It needs the `onnx` extra."""
