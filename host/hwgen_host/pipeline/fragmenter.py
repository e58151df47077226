"""The fragmenter: cuts an image into one fragment per step."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.sensitivity import compute_complexity, normalise_percentiles
from hwgen_host.pipeline.stage import Stage, store_as
from hwgen_host.pipeline.stripes import (
    ANGLE_COUNT,
    assign_stripes,
    dilate_masks,
    find_minimum_gini_angle,
)

MAX_PIXELS = 512 * 512
MAX_SIDE = 16_384


@dataclass(frozen=True, eq=False)
class Cut(Stage):
    """A [height, width] sensitivity map, its angle in degrees, and each pixel's stripe."""

    tag = "Cut"

    sensitivity: np.ndarray = field(metadata=store_as("sensitivity"))
    angle: int = field(metadata=store_as("angle"))
    stripes: np.ndarray = field(metadata=store_as("stripes"))

    def __post_init__(self) -> None:
        self._check_range("angle", 0, 359)
        self._freeze_array("sensitivity", np.float32)
        self._freeze_array("stripes", np.int32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fragmenter(Stage):
    """The paper's mechanism. The defaults are its settings, and the options are its ablations.

    `angle` replaces the Gini search by a fixed angle: 0 gives horizontal stripes. Weights of 0
    leave only the image's complexity. `overlap` dilates each stripe by that many pixels.
    `rms_target=None` disables RMS scaling. `saliency` and `projection` are [height, width] maps
    in [0, 1].
    """

    tag = "Fragmenter"

    saliency_weight: float = field(default=0.1, metadata=store_as("saliency_weight"))
    projection_weight: float = field(default=0.1, metadata=store_as("projection_weight"))
    angle: int | None = field(default=None, metadata=store_as("angle"))
    overlap: int = field(default=0, metadata=store_as("overlap"))
    rms_target: float | None = field(default=1.0, metadata=store_as("rms_target"))
    max_gain: float = field(default=6.0, metadata=store_as("max_gain"))
    saliency: np.ndarray | None = field(default=None, metadata=store_as("saliency"))
    projection: np.ndarray | None = field(default=None, metadata=store_as("projection"))
    cut: Cut | None = field(default=None, metadata=store_as("cut"))

    def __post_init__(self) -> None:
        self._check_range("saliency_weight", 0, 1000)
        self._check_range("projection_weight", 0, 1000)
        self._check_range("angle", 0, ANGLE_COUNT - 1)
        self._check_range("overlap", 0, 64)
        self._check_range("rms_target", 0.001, 1000)
        self._check_range("max_gain", 0.001, 1000)
        self._freeze_array("saliency", np.float32)
        self._freeze_array("projection", np.float32)

    def check_image_shape(self, shape: tuple[int, ...], steps: int) -> None:
        """Refuse images of [height, width] `shape` that cannot be cut into `steps` fragments."""
        pixel_count = shape[0] * shape[1]
        if pixel_count > MAX_PIXELS or max(shape) > MAX_SIDE:
            raise HwgenError(
                f"fragmentation takes up to {MAX_PIXELS:,} pixels and {MAX_SIDE:,} per side, "
                f"not {shape}; use a mitigation without fragment"
            )
        if steps > pixel_count:
            raise HwgenError(f"steps={steps} exceeds the {pixel_count} pixels to fragment")
        maps = [self.saliency, self.projection]
        if self.cut:
            maps += [self.cut.sensitivity, self.cut.stripes]
            if not 0 <= self.cut.stripes.min() <= self.cut.stripes.max() < steps:
                raise HwgenError(f"the stored cut does not have {steps} stripes")
        if any(values is not None and values.shape != shape for values in maps):
            raise HwgenError(f"the fragmenter's maps must have the images' shape, {shape}")

    def with_influence(self, saliency: np.ndarray, projection: np.ndarray) -> "Fragmenter":
        """A copy with SP and WP from [channel, height, width] values of any scale and sign."""
        saliency, projection = (
            normalise_percentiles(np.abs(values).mean(axis=0)) for values in (saliency, projection)
        )
        return replace(self, saliency=saliency, projection=projection)

    def search_cut(self, mean_image: np.ndarray, steps: int) -> Cut:
        """The cut for a batch whose [height, width] mean is `mean_image`."""
        weighted_complexity = compute_complexity(mean_image) * self._influence
        sensitivity = normalise_percentiles(weighted_complexity, tolerance=1e-12)
        angle = self.angle
        if angle is None:
            # With no cut yet, horizontal stripes run downwards and vertical ones to the right.
            angle = find_minimum_gini_angle(sensitivity, self.cut.angle if self.cut else 45)
        return Cut(sensitivity, angle, assign_stripes(sensitivity, angle, steps))

    def compute_masks(self, cut: Cut, steps: int) -> np.ndarray:
        """Boolean [step, height, width]: whether a step shows a pixel."""
        return dilate_masks(cut.stripes == np.arange(steps)[:, None, None], self.overlap)

    @cached_property
    def _influence(self) -> np.ndarray | float:
        terms = (self.saliency_weight, self.saliency), (self.projection_weight, self.projection)
        return 1 + sum(w * values.astype(float) for w, values in terms if values is not None)
