"""The columns of a layer table, and the other names that people give them."""

import re

CONV_NEEDS = "in_channels", "height", "width", "out_channels", "kernel_h", "kernel_w"
RESIZE_NEEDS = "channels", "depth", "height", "width", "out_depth", "out_height", "out_width"
CONV_OPTIONS = (
    "stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w", "pad_bottom", "pad_right", "groups",
    "kernel_d", "stride_d", "pad_d", "dilation_d", "pad_back",
    "transposed", "output_pad_d", "output_pad_h", "output_pad_w",
)  # fmt: skip
# The two ends of each axis.
SIDES = {"d": ("front", "back"), "h": ("top", "bottom"), "w": ("left", "right")}
SAVED = tuple(dict.fromkeys(("name", "batch", *CONV_NEEDS, *CONV_OPTIONS, *RESIZE_NEEDS, "align_corners", "count")))

_AXES = {"d": "(d|depth|z)", "h": "(h|height|y)", "w": "(w|width|x)"}
_STEMS = {
    "kernel": "(k|ksize|(kernel|filter)(size|shape)?)",
    "stride": "strides?",
    "pad": "pad(ding)?s?",
    "dilation": "dilation(s|rate)?",
    "output_pad": "out(put)?pad(ding)?s?",
}
# Each pattern is matched against a heading's letters and digits, in lower case.
_SPELLINGS = {
    "name": "name",
    "batch": "batch(size)?",
    "count": "count|repeat(s|count)?|repetitions|occurrences",
    "groups": "groups?|groupcount",
    "in_channels": "in(put)?(channels?|ch|c)|(channels|c)in",
    "out_channels": "out(put)?(channels?|ch|c)|(channels|c)out|filters",
    "channels": "channels",
    "align_corners": "aligncorners",
    "transposed": "(is)?transposed?",
    **{axis: f"(in|input)?({axis}|{axis[0]})" for axis in ("depth", "height", "width")},
    **{f"out_{axis}": f"out(put)?({axis}|{axis[0]})" for axis in ("depth", "height", "width")},
    "pads": "pads",
    **{stem.replace("pad", "padding"): words for stem, words in _STEMS.items()},
    **{f"{stem}_{axis}": words + ends for stem, words in _STEMS.items() for axis, ends in _AXES.items()},
    **{f"pad_{side}": _STEMS["pad"] + side for sides in SIDES.values() for side in sides},
}
_HEADING = re.compile("|".join(f"(?P<{column}>(n|num|numberof)?({words}))" for column, words in _SPELLINGS.items()))
_UNIT = re.compile(r"(\bin )?(?<![a-z])(px|pixels?|voxels?|elements|taps|images)\b|[(\[]h\W*x?\W*w[)\]]")


def plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def column_of(heading: str) -> str | None:
    match = _HEADING.fullmatch(re.sub(r"[^\w%]|_", "", _UNIT.sub("", heading.lower())))
    return match and match.lastgroup
