"""Tools for data: convert, inspect, preview and benchmark."""
