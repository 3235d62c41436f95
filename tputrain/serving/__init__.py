"""Writes exports, checks them, and predicts with them."""

import os

# ONNX Runtime reads this when it is imported. Without it, it reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
