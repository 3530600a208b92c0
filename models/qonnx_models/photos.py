"""Seeded crops of the photographs that ship with scikit-image and scikit-learn."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from skimage import data
from sklearn.datasets import load_sample_images

_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@functools.cache
def _photos() -> list[torch.Tensor]:
    arrays = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    arrays += [data.stereo_motorcycle()[0], *load_sample_images().images]
    return [torch.from_numpy(np.array(array)).permute(2, 0, 1) / 255 for array in arrays]


def crops(count: int, seed: int, size: int = 224) -> torch.Tensor:
    """Square crops of 40% to 100% of a photo's shorter side, normalized as for ImageNet."""
    generator = np.random.default_rng(seed)
    images = []
    for index in range(count):
        photo = _photos()[index % len(_photos())]
        side = int(min(photo.shape[1:]) * generator.uniform(0.4, 1))
        top, left = (generator.integers(length - side + 1) for length in photo.shape[1:])
        crop = photo[None, :, top : top + side, left : left + side]
        images.append(F.interpolate(crop, size, mode="bilinear", antialias=True))
    return (torch.cat(images) - _MEAN) / _DEVIATION


def patches(count: int, seed: int, size: int, unseen: bool = False) -> torch.Tensor:
    """Squares at the photos' own resolution, from 0 to 1. Two photos are kept for `unseen`."""
    generator, photos = np.random.default_rng(seed), _photos()
    photos, squares = photos[1:3] if unseen else [photos[0], *photos[3:]], []
    for index in generator.integers(len(photos), size=count):
        top, left = (generator.integers(n - size + 1) for n in photos[index].shape[1:])
        squares.append(photos[index][:, top : top + size, left : left + size])
    return torch.stack(squares)
