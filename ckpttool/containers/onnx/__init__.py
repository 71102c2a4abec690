"""ONNX models, walked field by field so that no weight is read to list them."""
