"""ONNX exports."""
