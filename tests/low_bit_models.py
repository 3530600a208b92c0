"""Small networks with hand-written quantizers, as people train them for an FPGA."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from helpers import Lambda, batch_norm
from qonnx_models.research_pact import with_floor_pact


def research_pact(bits=4):
    layers = [nn.Conv2d(3, 8, 3, bias=False), batch_norm(8), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 16, 3, bias=False), batch_norm(16), nn.ReLU()]
    return with_floor_pact(nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10)), bits, 2.0)


def sign():
    return Lambda(lambda _, x: torch.where(x >= 0, 1.0, -1.0))


def binarized(layer):
    scaled = Lambda(lambda _, w: torch.where(w >= 0, 1.0, -1.0) * 0.125)
    return parametrize.register_parametrization(layer, "weight", scaled)


def binary_net(norm=batch_norm, activation=sign):
    return nn.Sequential(
        sign(),
        *(binarized(nn.Conv2d(3, 16, 3, bias=False)), norm(16), activation(), nn.MaxPool2d(2)),
        *(binarized(nn.Conv2d(16, 16, 3, bias=False)), norm(16), activation(), nn.Flatten()),
        binarized(nn.Linear(144, 10, bias=False)),
    ).eval()
