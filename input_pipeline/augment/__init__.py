"""RandAugment, AutoAugment, cutout and random erasing, on square uint8 images of a static size.

Where they can, the operations reshape an image to rows, [height, width * 3], since an inner loop
over three channels is several times slower. They also avoid `tf.where` and `tf.gather`, which cost
5 to 10 ns a byte, while arithmetic costs less than 1 ns.
"""
