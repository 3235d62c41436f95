import io

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from input_pipeline.decoders import exif

pytestmark = pytest.mark.both_stacks
ORIENTATION = 0x0112
read = tf.function(exif.orientation, [tf.TensorSpec([], tf.string)], autograph=False)


@st.composite
def blocks(draw):
    """Pillow writes the block, with private and standard tags on both sides of the orientation."""
    tags = Image.Exif()
    tags.endian = draw(st.sampled_from("<>"))
    others = st.dictionaries(st.sampled_from([0x100, 0x101, 0x128, 0xC000]), st.integers(1, 8))
    tags.update(draw(others) | {0x010F: draw(st.text("ab\x12", max_size=20))})
    if draw(st.booleans()):
        tags[ORIENTATION] = draw(st.integers(0, 12))
    return tags.tobytes().removeprefix(b"Exif\0\0")


def pillow_orientation(block):
    tags = Image.Exif()
    tags.load_from_fp(io.BytesIO(block))
    return tags[ORIENTATION] if 1 <= tags.get(ORIENTATION, 0) <= 8 else 1


@given(blocks())
def test_the_orientation_matches_pillow(block):
    assert int(read(block)) == pillow_orientation(block)


@given(blocks(), st.integers(0, 90), st.binary(max_size=40))
def test_a_damaged_block_never_fails_an_image(block, length, junk):
    assert int(read(block[:length])) in (1, pillow_orientation(block))
    assert 1 <= int(read(block[:length] + junk)) <= 8
