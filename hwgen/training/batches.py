"""Shuffled, augmented and encoded batches, on the training device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwgen.errors import HwgenError
from hwgen.training.recipes import Recipe
from hwgen_host.pipeline import Encoder, Pipeline

Batch = tuple[Tensor, Tensor]

# A GPU prepares about this many values at a time, so that it launches few kernels per batch.
_CHUNK_VALUES = 1 << 25
_MAX_RESIDENT_BYTES = 1 << 31


class BatchLoader:
    """On a GPU, images are stored, augmented and encoded there, by `encode_images`.

    Everywhere else, and with `searches_each_batch`, the host's pipeline encodes the batches.
    """

    def __init__(
        self,
        samples: np.ndarray,
        targets: np.ndarray,
        pipeline: Pipeline,
        recipe: Recipe,
        batch_size: int,
        device: torch.device,
        *,
        searches_each_batch: bool = False,
    ) -> None:
        if (recipe.shift or recipe.flip) and (samples.ndim < 4 or min(samples.shape[-2:]) < 2):
            raise HwgenError(
                f"shift={recipe.shift} and flip={recipe.flip} need images, and the samples have "
                f"shape {samples.shape[1:]}"
            )
        self.samples, self.pipeline, self.recipe = samples, pipeline, recipe
        self.batch_size, self.device = batch_size, device
        self.searches_each_batch = searches_each_batch
        self.targets = torch.tensor(targets, device=device)
        # A short last batch would give batch norm poor statistics, so it is dropped.
        self.batch_count = len(samples) // batch_size
        self._resident_images: Tensor | None = None
        if (
            device.type != "cpu"
            and isinstance(pipeline.encoder, Encoder)
            and pipeline.get_raw_unit(samples.dtype) == 255
            and not (pipeline.normaliser or searches_each_batch)
            and (samples.dtype, samples.shape[1:]) == (np.uint8, pipeline.sample_shape)
            and samples.nbytes <= _MAX_RESIDENT_BYTES
        ):
            self._resident_images = torch.tensor(samples, device=device)

    def encode_samples(self, samples: np.ndarray, spike_seed: int = 0) -> Tensor:
        cut = "batch" if self.searches_each_batch else "stored"
        frames = self.pipeline.encode(samples, cut, seed=spike_seed)
        return torch.from_numpy(frames).to(self.device).float()

    def iterate_fixed_batches(self, seed: int, batch_count: int) -> Iterator[Batch]:
        """The same first `batch_count` batches on every call, without augmentation."""
        order = np.random.default_rng([seed, 2]).permutation(len(self.samples))
        for batch_index in range(min(batch_count, self.batch_count)):
            indices = order[batch_index * self.batch_size :][: self.batch_size]
            yield self.encode_samples(self.samples[indices]), self.targets[indices]

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        sample_count = self.batch_count * self.batch_size
        spike_seed = int(rng.integers(1, 2**32))
        order = rng.permutation(len(self.samples))[:sample_count]
        draws = torch.from_numpy(rng.random((sample_count, 4), np.float32))
        indices = torch.from_numpy(order).to(self.device)
        targets = self.targets[indices].split(self.batch_size)
        if self._resident_images is None:
            frames = self._encode_on_host(order, draws, spike_seed)
        else:
            frames = self._encode_on_device(self._resident_images, indices, draws.to(self.device))
        return zip(frames, targets, strict=True)

    def _encode_on_host(self, order: np.ndarray, draws: Tensor, seed: int) -> Iterator[Tensor]:
        for start in range(0, len(order), self.batch_size):
            rows = slice(start, start + self.batch_size)
            samples = torch.from_numpy(self.samples[order[rows]])
            samples = augment_images(samples, draws[rows], self.recipe)
            yield self.encode_samples(samples.numpy(), seed)

    def _encode_on_device(self, images: Tensor, indices: Tensor, draws: Tensor) -> Iterator[Tensor]:
        batch_values = self.batch_size * self.pipeline.frames * images[0].numel()
        chunk_size = max(_CHUNK_VALUES // batch_values, 1) * self.batch_size
        masks = torch.tensor(self.pipeline.stored_masks != 0, device=self.device).float()
        for rows, row_draws in zip(indices.split(chunk_size), draws.split(chunk_size), strict=True):
            chunk = augment_images(images[rows], row_draws, self.recipe)
            yield from encode_images(chunk, self.pipeline, masks).split(self.batch_size)


def augment_images(images: Tensor, draws: Tensor, recipe: Recipe) -> Tensor:
    """Shift and mirror each image, as decided by its row of uniform `draws`."""
    if not (recipe.shift or recipe.flip):
        return images
    height, width = images.shape[-2:]
    offsets = (draws[:, :2] * (2 * recipe.shift + 1)).long()
    offsets = torch.where(draws[:, 3:] < recipe.shifted_fraction, offsets, recipe.shift)
    rows = torch.arange(height, device=images.device) + offsets[:, :1]
    columns = torch.arange(width, device=images.device) + offsets[:, 1:]
    if recipe.flip:
        columns = torch.where(draws[:, 2:3] < 0.5, columns.flip(1), columns)
    planes = functional.pad(images.flatten(1, -3), [recipe.shift] * 4)
    pixels = (rows[:, :, None] * planes.shape[-1] + columns[:, None]).flatten(1)
    pixels = pixels[:, None].expand(-1, planes.shape[1], -1)
    return planes.flatten(2).gather(2, pixels).view(images.shape)


def encode_images(images: Tensor, pipeline: Pipeline, masks: Tensor) -> Tensor:
    """`pipeline.encode` for bytes on any device, with [frame, value] `masks` of 0 and 1.

    Poisson spikes come from torch's generator, and integer RMS scaling is approximated in float.
    """
    encoder, fragmenter = pipeline.encoder, pipeline.fragmenter
    assert isinstance(encoder, Encoder)
    values = images.flatten(1)[:, None] * (masks / 255)
    if fragmenter and fragmenter.rms_target is not None:
        mean_square = values.square().sum(2, keepdim=True) / masks.sum(1, keepdim=True).clamp(min=1)
        values *= (fragmenter.rms_target * mean_square.rsqrt()).clamp(max=fragmenter.max_gain)
    if encoder.kind == "poisson":
        values.gt_(torch.rand_like(values).mul_(encoder.full_scale))
    elif encoder.kind == "threshold":
        values.ge_(encoder.threshold)
    else:
        values.div_(encoder.unit).add_(0.5).floor_().clamp_(max=encoder.high)
    return values.view(len(images), pipeline.frames, *pipeline.input_shape)
