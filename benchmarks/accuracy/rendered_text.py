"""Seeded pictures of text, normalized as PaddleOCR's nets take them."""

import random
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Prose that comes with Python.
WORDS = " ".join(topics[name] for name in ("execmodel", "objects", "types")).split()


def sentence(draw: random.Random, words: int) -> str:
    start = draw.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def picture(seed: int, height: int, width: int, may_flip: bool = False) -> np.ndarray:
    """One line if the picture is low, and otherwise a page. It has no batch axis."""
    draw = random.Random(seed)
    paper, ink = (tuple(draw.randint(*ends) for _ in "rgb") for ends in ((170, 255), (0, 90)))
    image = Image.new("RGB", (width, height), paper)
    top = draw.randint(0, 6)
    while top < height - 30:
        size = draw.randint(26, 36) if height < 100 else draw.randint(12, 30)
        place, font = (draw.randint(2, 20), top), ImageFont.load_default(size)
        ImageDraw.Draw(image).text(place, sentence(draw, draw.randint(2, 6)), ink, font)
        top += 2 * size
    pixels = np.asarray(image.rotate(180) if may_flip and seed % 2 else image, np.float32)
    pixels = pixels + np.random.default_rng(seed).normal(0, 3, pixels.shape).astype(np.float32)
    return np.ascontiguousarray((pixels / 127.5 - 1).transpose(2, 0, 1))
