"""Four public image classifiers and a 3D U-Net, with random weights, so that measuring one needs no download."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

CLASSES = 1000
# Expansion, output channels, blocks, the first block's stride, and the depthwise filter's size.
MOBILENET_V2 = (
    (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3),
)  # fmt: skip
EFFICIENTNET_B0 = (
    (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3),
)  # fmt: skip


class Unit(nn.Module):
    """A conv, its batch norm, and perhaps an activation."""

    def __init__(
        self, channels: tuple[int, int], size: int = 1, stride: int = 1, activation: Any = nn.Identity, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(*channels, size, stride, size // 2, groups=groups, bias=False)
        self.norm, self.activation = nn.BatchNorm2d(channels[1], momentum=None), activation()

    def forward(self, x: Any) -> Any:
        return self.activation(self.norm(self.conv(x)))


class Block(nn.Module):
    def __init__(self, branch: Sequence[Any], skip: Any = None, activation: Any = nn.Identity) -> None:
        super().__init__()
        self.branch, self.skip, self.activation = nn.Sequential(*branch), skip, activation()

    def forward(self, x: Any) -> Any:
        return self.activation(self.branch(x) + self.skip(x)) if self.skip else self.branch(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Any) -> Any:
        return x * self.excite(nn.functional.silu(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()


def _classifier(stem: Sequence[Any], blocks: Sequence[Any], top: Sequence[Any], channels: int) -> Any:
    model, head = nn.Sequential(), (*top, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))
    for name, layers in {"stem": stem, "blocks": blocks, "head": head}.items():
        model.add_module(name, nn.Sequential(*layers))
    return model


def resnet(stages: Sequence[int], expansion: int) -> Any:
    """He and others, 2015. With an `expansion` the blocks are bottlenecks, strided at their 3x3."""
    channels, blocks, unit = 64, list[Any](), partial(Unit, activation=nn.ReLU)
    for width, count in zip((64, 128, 256, 512), stages, strict=True):
        for stride in (1 if width == 64 else 2, *[1] * (count - 1)):
            ends = channels, width * expansion
            if expansion == 1:
                branch = [unit(ends, 3, stride), Unit((width, width), 3)]
            else:
                branch = [unit((channels, width)), unit((width, width), 3, stride), Unit((width, ends[1]))]
            blocks.append(Block(branch, nn.Identity() if channels == ends[1] else Unit(ends, 1, stride), nn.ReLU))
            channels = ends[1]
    return _classifier([unit((3, 64), 7, 2), nn.MaxPool2d(3, 2, 1)], blocks, [], channels)


def inverted_residuals(stages: Sequence[Sequence[int]], activation: Any, squeezes: bool) -> Any:
    """MobileNetV2 (Sandler and others, 2018), and EfficientNet (Tan and Le, 2019), which `squeezes`."""
    channels, blocks, unit = 32, list[Any](), partial(Unit, activation=activation)
    for expansion, narrow, count, first_stride, size in stages:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = expansion * channels
            branch = [unit((channels, wide))] if expansion > 1 else []
            branch += [unit((wide, wide), size, stride, groups=wide)]
            branch += [SqueezeExcite(wide, channels // 4)] if squeezes else []
            skip = nn.Identity() if stride == 1 and channels == narrow else None
            blocks.append(Block([*branch, Unit((wide, narrow))], skip))
            channels = narrow
    return _classifier([unit((3, 32), 3, 2)], blocks, [unit((channels, 1280))], 1280)


class UNet(nn.Module):
    """After Çiçek and others, 2016, with instance norm and trilinear upsampling. Each level holds the next."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encode = self.twice(channels, widths[0])
        self.below = UNet(widths[0], widths[1:]) if widths[1:] else None
        self.decode = self.twice(sum(widths[:2]), widths[0]) if widths[1:] else None

    @staticmethod
    def twice(channels: int, width: int) -> Any:
        def unit(inputs: int) -> tuple[Any, ...]:
            return nn.Conv3d(inputs, width, 3, 1, 1), nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)

        return nn.Sequential(*unit(channels), *unit(width))

    def forward(self, x: Any) -> Any:
        skip = self.encode(x)
        if self.below is None or self.decode is None:
            return skip
        coarse = self.below(nn.functional.max_pool3d(skip, 2))
        return self.decode(torch.cat((nn.functional.interpolate(coarse, skip.shape[2:], mode="trilinear"), skip), 1))


BUILDERS: dict[str, Callable[[], Any]] = {
    "resnet18": partial(resnet, (2, 2, 2, 2), 1),
    "resnet50": partial(resnet, (3, 4, 6, 3), 4),
    "mobilenet_v2": partial(inverted_residuals, MOBILENET_V2, nn.ReLU6, False),
    "efficientnet_b0": partial(inverted_residuals, EFFICIENTNET_B0, nn.SiLU, True),
    "unet3d": lambda: nn.Sequential(UNet(1, (16, 32, 64, 128)), nn.Conv3d(16, 4, 1)),
}


def bundled_model(name: str) -> Any:
    """Its norms have seen one random batch. Without that, activations fade to nothing and any answer would pass."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = BUILDERS[name]()
        if any(isinstance(each, nn.BatchNorm2d) for each in model.modules()):
            model(torch.randn(4, 3, 128, 128))
    return model.eval()
