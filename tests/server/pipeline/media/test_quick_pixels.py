"""The work that an image processor is spared changes none of its values or errors."""

import numpy as np
import pytest
from PIL import Image

from calibfeed_server.pipeline.tokenizer.quick_pixels import quick_steps
from harness.models import ON_OLDEST_TRANSFORMERS
from harness.old_packages import pillow_processor

pytestmark = pytest.mark.skipif(ON_OLDEST_TRANSFORMERS, reason="It has no Pillow backend.")

SIZE = {"height": 24, "width": 32}
RANDOM = np.random.default_rng(0)


@pytest.fixture
def processor():
    return pillow_processor("ViTImageProcessor")(size=SIZE, image_mean=[0.4, 0.5, 0.6])


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(RANDOM.integers(0, 256, (24, 32, 3), np.uint8)),
        Image.fromarray(RANDOM.integers(0, 256, (32, 24, 3), np.uint8)),
        RANDOM.random((3, 24, 32)),  # Pillow rounds these, even where it keeps their size.
    ],
)
def test_the_values_are_those_of_the_processor_alone(processor, image):
    with quick_steps(processor):
        quick = processor(image, return_tensors="np")["pixel_values"]
    assert quick.tobytes() == processor(image, return_tensors="np")["pixel_values"].tobytes()


def test_an_image_of_the_wanted_size_skips_pillow_only_inside_the_block(processor, monkeypatch):
    image, resize, resized = Image.new("RGB", (32, 24)), Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda *given, **named: resized.append(1) or resize(*given, **named)
    )
    with quick_steps(processor):
        processor(image)
    assert not resized
    processor(image)
    assert resized


def test_an_unknown_filter_is_refused_for_an_image_of_the_wanted_size(processor):
    with quick_steps(processor), pytest.raises(ValueError, match="Unknown resampling filter"):
        processor(Image.new("RGB", (32, 24)), resample=99)
