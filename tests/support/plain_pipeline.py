"""The paper's equations 1 to 4, written directly, in NumPy and SciPy."""

import numpy as np
from scipy import ndimage, special

TAPS = np.arange(-4, 5)


def normalise_percentiles(values):
    low, high = np.percentile(values, [1, 99])
    return np.clip((values - low) / (high - low), 0, 1)


def create_gaussian(sigma):
    kernel = np.exp(-(TAPS[:, None] ** 2 + TAPS**2) / (2 * sigma**2))
    return kernel / kernel.sum()


def create_laplacian_of_gaussian(sigma):
    kernel = create_gaussian(sigma) * (TAPS[:, None] ** 2 + TAPS**2 - 2 * sigma**2) / sigma**4
    return kernel - create_gaussian(sigma) * kernel.sum()


def compute_sensitivity(
    image, saliency=0, projection=0, saliency_weight=0.1, projection_weight=0.1
):
    def correlate(values, kernel):
        return ndimage.correlate(values, kernel, mode="nearest")

    blobs = sum(
        weight * np.abs(correlate(image, create_laplacian_of_gaussian(sigma)))
        for sigma, weight in ((1, 0.5), (2, 0.3), (4, 0.2))
    )
    edges = np.hypot(*(ndimage.sobel(image, axis, mode="nearest") for axis in (0, 1)))
    variance = (
        correlate(image**2, create_gaussian(1.5)) - correlate(image, create_gaussian(1.5)) ** 2
    )
    influence = 1 + saliency_weight * saliency + projection_weight * projection
    return normalise_percentiles((blobs + edges + variance) * influence)


def project_positions(shape, degrees):
    y, x = np.indices(shape)
    positions = x * np.sin(np.radians(degrees)) + y * np.cos(np.radians(degrees))
    return np.round(positions - positions.min(), 9).ravel()


def compute_gini_coefficient(sensitivity, degrees):
    bins = np.floor(project_positions(sensitivity.shape, degrees) + 0.5).astype(int)
    profile = np.bincount(bins, sensitivity.ravel())
    return np.abs(profile[:, None] - profile).sum() / (2 * len(profile) ** 2 * profile.mean())


def find_minimum_gini_angle(sensitivity):
    """Of the two opposite directions, the one towards the bottom right."""
    angle = min(
        range(180), key=lambda degrees: round(compute_gini_coefficient(sensitivity, degrees), 12)
    )
    return angle if angle < 135 else angle + 180


def assign_stripes(sensitivity, degrees, steps):
    order = np.argsort(project_positions(sensitivity.shape, degrees), kind="stable")
    loads = sensitivity.ravel()[order]
    ends = np.searchsorted(np.cumsum(loads), loads.sum() * np.arange(1, steps) / steps) + 1
    labels = np.empty(sensitivity.size, int)
    for step, pixels in enumerate(np.split(order, ends)):
        labels[pixels] = step
    return labels.reshape(sensitivity.shape)


def scale_fragments(images, masks, target=1.0, max_gain=6.0):
    """[sample, step, channel, row, column] from [sample, channel, row, column] floats."""
    fragments = images[:, None] * masks[:, None]
    area = masks.sum(axis=(1, 2)) * images.shape[1]
    rms = np.sqrt((fragments**2).sum(axis=(2, 3, 4)) / area)
    gains = np.minimum(target / np.maximum(rms, 1e-12), max_gain)
    return fragments * gains[..., None, None, None]


def compute_batch_fragments(images, steps, saliency=0, projection=0):
    sensitivity = compute_sensitivity(images.mean(axis=(0, 1)), saliency, projection)
    labels = assign_stripes(sensitivity, find_minimum_gini_angle(sensitivity), steps)
    return scale_fragments(images, np.stack([labels == step for step in range(steps)]))


def decode_by_entropy(logits, temperature=2.0):
    entropy = special.entr(special.softmax(logits, axis=2)).sum(axis=2)
    return (special.softmax(-temperature * entropy, axis=1)[..., None] * logits).sum(axis=1)
