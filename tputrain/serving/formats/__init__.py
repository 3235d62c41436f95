"""The export formats, with a module for each."""
