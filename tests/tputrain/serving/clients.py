"""The clients that docs/serving.md gives."""

import re

from tests.conftest import ROOT

_BLOCKS = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.DOTALL
)


def _block_with(text):
    return next(block for block in _BLOCKS if text in block)


PREPROCESS = _block_with("def preprocess")
ONNX = _block_with("import onnxruntime")
LITERT = _block_with("ai_edge_litert")
MEDIAPIPE = _block_with("import mediapipe")
