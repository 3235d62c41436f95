"""The export formats, one module to each."""
