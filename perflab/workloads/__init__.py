"""The layers of a network, from a table, an ONNX file or a torch module."""
