"""Resizes in a whole model are ours, in every mode, and an argmax joins the resize before it."""

import pytest

torch = pytest.importorskip("torch")
from tests.torch.modules import F, Model, few_kernels, image, in_torch, steps_after_checking  # noqa: E402, F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_mode_at_any_scale(layout):
    def forward(self, x):
        y, signal, volume = self.a(x), x.flatten(2), x[:, :, None]
        parts = [F.interpolate(each, (23, 17), mode="bilinear") for each in (x, y)]
        return [
            self.b(torch.cat([parts[0][:, :8], parts[1][:, 8:]], 1)),
            torch.cat([F.interpolate(y, (13, 30), mode=mode) for mode in ("nearest", "bilinear")], 1),
            F.interpolate(x, scale_factor=(2.05, 0.7)),
            F.interpolate(x, scale_factor=(2.05, 14.0)),
            F.interpolate(y, scale_factor=1.7, mode="nearest-exact"),
            F.interpolate(y, scale_factor=1.7, mode="bilinear", align_corners=True),
            F.interpolate(signal, scale_factor=0.3, mode="linear"),
            F.interpolate(signal, 50, mode="nearest-exact"),
            F.interpolate(volume, (3, 5, 20), mode="trilinear"),
            F.interpolate(volume, (3, 5, 20)),
        ]

    assert in_torch(steps_after_checking(Model(forward), image().to(memory_format=layout))) == []


@pytest.mark.parametrize("keepdim", [False, True])
def test_an_argmax_joins_the_resize(keepdim):
    def forward(self, x):
        y = self.a(x)
        volume = F.interpolate(y[:, :, None], (2, 9, 31), mode="trilinear", align_corners=True)
        return F.interpolate(y, scale_factor=2.5, mode="bilinear").argmax(1, keepdim), volume.argmax(-4, keepdim)

    steps = steps_after_checking(Model(forward), image())
    assert [step.kernel for step in steps if "argmax" in step.fused] == ["argmax_separable"] * 2


def test_logits_that_are_wanted_too_and_other_axes_keep_their_own_steps():
    def forward(self, x):
        y = self.a(x)
        logits = F.interpolate(y, (20, 21), mode="bilinear")
        others = F.interpolate(y, 5, mode="bilinear").argmax(2), F.interpolate(y, 30).argmax(1)
        return logits, logits.argmax(1), others, F.interpolate(y, 25, mode="bilinear").argmin(1)

    steps = steps_after_checking(Model(forward), image())
    assert [len(step.fused) for step in steps if {"argmax", "argmin"} & set(step.fused)] == [1] * 4
