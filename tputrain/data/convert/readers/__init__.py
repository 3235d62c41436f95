"""A module to each format. A reader knows its format and nothing else.

A reader of label files has `read(LabelFile)`, and a reader of whole data sets has `read(DataSet)`.
Each returns None if the source is not in its format.
"""
