"""Traces a float encoder to an ONNX graph, and quantizes that graph."""
