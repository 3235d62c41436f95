"""The Python API. It imports only the standard library."""
