"""A generator whose style scales and shifts each channel, and so needs a quantized broadcast.

python -m qonnx_models.adain
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_models.digits import load_data
from qonnx_models.example import ship
from qonnx_models.training import train
from qonnx_torch import quantize

STYLE = 16


class StyledBlock(nn.Module):
    """AdaIN (Huang and Belongie, arXiv 1703.06868), and then a convolution at twice the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm2d(inputs)
        self.style = nn.Linear(STYLE, 2 * inputs)
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        gamma, beta = self.style(style)[..., None, None].chunk(2, dim=1)
        x = (1 + gamma) * self.norm(x) + beta
        return F.leaky_relu(self.conv(F.interpolate(x, scale_factor=2)), 0.2)


class Generator(nn.Module):
    """Draws an 8x8 digit from a style."""

    def __init__(self) -> None:
        super().__init__()
        self.start = nn.Linear(STYLE, 64 * 2 * 2)
        self.blocks = nn.ModuleList([StyledBlock(64, 32), StyledBlock(32, 16)])
        self.to_image = nn.Conv2d(16, 1, 1)

    def forward(self, style: Tensor) -> Tensor:
        x = self.start(style).unflatten(1, (64, 2, 2))
        for block in self.blocks:
            x = block(x, style)
        return self.to_image(x).sigmoid()


def main(steps: int = 300) -> None:
    torch.manual_seed(0)
    images, test_images, *_ = load_data()
    encoder, generator = nn.Sequential(nn.Flatten(), nn.Linear(64, STYLE)), Generator()
    both = nn.Sequential(encoder, generator)

    def loss() -> Tensor:
        batch = images[torch.randint(len(images), (64,))]
        return F.mse_loss(both(batch), batch)

    train(both, loss, steps, rate=5e-3)
    styles, unseen = encoder(images).detach(), encoder(test_images).detach()
    session = ship(quantize(generator, styles.split(128)), (styles[:8],), (unseen[:64],))
    drawn = torch.from_numpy(session.run(unseen.numpy())[0])
    errors = (F.mse_loss(y, test_images).item() for y in (drawn, generator(unseen)))
    print("squared error on unseen digits {:.4f}; float {:.4f}".format(*errors))


if __name__ == "__main__":
    main()
