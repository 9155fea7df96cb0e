"""Devices, precision, ranks, threads and memory."""

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
INFERENCE_PRECISIONS = (*PRECISIONS, "int8")
