"""Which export formats a test of "every format" runs."""

from tputrain.serving import versions

# These hold the whole computation. safetensors holds only weights, and refuses small models, --tta
# and thresholds. It has tests of its own.
WITH_GRAPH = [name for name in versions.MODEL_FILES if name != "safetensors"]
