"""One module per file format. Each has `decode(content)`, which returns uint8 RGB.

`header`, `exif` and `alpha` hold what the formats share.
"""
