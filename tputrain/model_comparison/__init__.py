"""`tputrain report OLD NEW`: compares two models image by image.

`contenders` opens the models and `eval_data` the images. `held_out` finds the images that are fair
to both, `outcomes` runs each model on those, and `verdict` says what the difference shows.
`pairing` takes these steps in turn.
"""
