"""Image classifiers and segmenters of well-known kinds, with random weights, so that none needs a download."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

CLASSES = 1000
# Expansion, output channels, blocks, the first block's stride, and the depthwise filter's size.
MOBILENET_V2 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
EFFICIENTNET_B0 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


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


class DenseLayer(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        narrow = Unit((channels, 4 * growth), activation=nn.ReLU)
        self.grow = nn.Sequential(*_activated(channels), narrow, nn.Conv2d(4 * growth, growth, 3, 1, 1, bias=False))

    def forward(self, x: Any) -> Any:
        return torch.cat((x, self.grow(x)), dim=1)


def _activated(channels: int) -> list[Any]:
    return [nn.BatchNorm2d(channels, momentum=None), nn.ReLU()]


def densenet(stages: Sequence[int], growth: int) -> Any:
    """Huang and others, 2017. Each layer adds `growth` channels to all those before it."""
    channels, blocks = 2 * growth, list[Any]()
    for count in stages:
        if blocks:
            blocks += [*_activated(channels), nn.Conv2d(channels, channels // 2, 1, bias=False), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(count):
            blocks.append(DenseLayer(channels, growth))
            channels += growth
    stem = [Unit((3, 2 * growth), 7, 2, nn.ReLU), nn.MaxPool2d(3, 2, 1)]
    return _classifier(stem, blocks, _activated(channels), channels)


class Attention(nn.Module):
    HEAD_WIDTH = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Any) -> Any:
        batch, count, _ = tokens.shape
        parts = self.project(tokens).chunk(3, dim=-1)
        by_head = (part.view(batch, count, -1, self.HEAD_WIDTH).transpose(1, 2) for part in parts)
        return self.mix(nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(tokens.shape))


class OverPixels(nn.Sequential):
    """Its layers take the pixels of an image as tokens."""

    def forward(self, x: Any) -> Any:
        tokens = super().forward(x.permute(0, 2, 3, 1).flatten(1, 2))
        return tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def _transformer(width: int) -> list[Any]:
    attend = [nn.LayerNorm(width), Attention(width)]
    expand = [nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)]
    return [Block(attend, nn.Identity()), Block(expand, nn.Identity())]


def hybrid(widths: Sequence[int]) -> Any:
    """Convs make the image smaller, and transformer blocks follow each step, as in the mobile hybrids."""
    stem, blocks = [Unit((3, 32), 3, 2, nn.Hardswish), Unit((32, widths[0]), 3, 2, nn.Hardswish)], list[Any]()
    for channels, width in pairwise(widths):
        blocks += [Unit((channels, channels), 7, 2, groups=channels), Unit((channels, width))]
        blocks.append(OverPixels(*_transformer(width), *_transformer(width)))
    return _classifier(stem, blocks, [], widths[-1])


class Pyramid(nn.Module):
    """A conv encoder under SegFormer's decoder (Xie and others, 2021), which resizes every level to the finest."""

    def __init__(self, widths: Sequence[int], embedding: int, classes: int) -> None:
        super().__init__()
        self.stem = Unit((3, widths[0]), 3, 2, nn.ReLU)
        self.encode = nn.ModuleList(Unit(ends, 3, 2, nn.ReLU) for ends in pairwise(widths))
        self.embed = nn.ModuleList(OverPixels(nn.Linear(width, embedding)) for width in widths[1:])
        self.fuse = Unit((embedding * len(self.embed), embedding), activation=nn.ReLU)
        self.classify = nn.Conv2d(embedding, classes, 1)

    def forward(self, x: Any) -> Any:
        resized = partial(nn.functional.interpolate, mode="bilinear")
        levels = [self.stem(x)]
        for encode in self.encode:
            levels.append(encode(levels[-1]))
        finest = levels[1].shape[2:]
        embedded = [resized(embed(level), finest) for embed, level in zip(self.embed, levels[1:], strict=True)]
        return resized(self.classify(self.fuse(torch.cat(embedded, dim=1))), x.shape[2:])


BUILDERS: dict[str, Callable[[], Any]] = {
    "resnet18": partial(resnet, (2, 2, 2, 2), 1),
    "resnet50": partial(resnet, (3, 4, 6, 3), 4),
    "mobilenet_v2": partial(inverted_residuals, MOBILENET_V2, nn.ReLU6, False),
    "efficientnet_b0": partial(inverted_residuals, EFFICIENTNET_B0, nn.SiLU, True),
    "unet3d": lambda: nn.Sequential(UNet(1, (16, 32, 64, 128)), nn.Conv3d(16, 4, 1)),
    "densenet121": partial(densenet, (6, 12, 24, 16), 32),
    "hybrid": partial(hybrid, (64, 96, 160, 256)),
    "pyramid": partial(Pyramid, (16, 24, 48, 96, 192), 64, 12),
}


def bundled_model(name: str) -> Any:
    """Its norms have seen one random batch. Without that, activations fade to nothing and any answer would pass."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = BUILDERS[name]()
        if any(isinstance(each, nn.BatchNorm2d) for each in model.modules()):
            model(torch.randn(4, 3, 128, 128))
    return model.eval()
