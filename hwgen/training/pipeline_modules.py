"""The trainable stages of the host's pipeline: input normalisation, and decoding with its loss."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwgen.training.qat.tensors import convert_to_tensor
from hwgen_host.pipeline import Decoder, Normaliser


class InputNorm(nn.Module):
    """Batch norm of each input of each frame, which is exported as the host's `Normaliser`."""

    def __init__(self, stage: Normaliser, encoder_unit: float) -> None:
        super().__init__()
        self.stage, self.encoder_unit = stage, encoder_unit
        self.norm = nn.BatchNorm1d(stage.gain.size, eps=1e-3)

    def forward(self, frames: Tensor) -> Tensor:
        real_values = self.norm(frames.flatten(1) * self.encoder_unit)
        codes = (real_values / self.stage.unit).clamp(self.stage.low, self.stage.high)
        codes.detach().round_()
        return codes.view(frames.shape)

    @torch.no_grad()
    def update_statistics(self, batches: list[Tensor]) -> None:
        inputs = torch.cat(batches).flatten(1) * self.encoder_unit
        self.norm.running_var, self.norm.running_mean = torch.var_mean(inputs, 0)

    @torch.no_grad()
    def export_stage(self) -> Normaliser:
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        offset = norm.bias - gain * norm.running_mean
        gains, offsets = (v.view(self.stage.gain.shape).cpu().numpy() for v in (gain, offset))
        return replace(self.stage, gain=gains, offset=offsets)


class Readout(nn.Module):
    """The host's decoder in differentiable form, and the loss on its scores.

    For classes the loss is the paper's RMSE, or else cross-entropy at a learned `sharpness`, which
    cannot change a prediction. For regression it is the mean squared error of standardised targets.
    With `is_batch_normalised` outputs, the targets are standardised over the batch as well.
    """

    codewords: Tensor | None
    target_scale: Tensor | None
    target_offset: Tensor | None

    def __init__(
        self,
        decoder: Decoder,
        *,
        rmse: bool,
        sharpness: float = 1.0,
        is_batch_normalised: bool = False,
    ) -> None:
        super().__init__()
        self.decoder, self.rmse = decoder, rmse
        self.is_batch_normalised = is_batch_normalised
        for name in ("codewords", "target_scale", "target_offset"):
            values = getattr(decoder, name)
            self.register_buffer(name, None if values is None else convert_to_tensor(values))
        is_learned = not (rmse or decoder.is_regression)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(sharpness)), is_learned)

    def forward(self, outputs: Tensor) -> Tensor:
        """[sample, class] scores of [step, sample, ...] outputs, before any activation."""
        scores = self._reduce_steps(outputs.flatten(2) * self.decoder.unit)
        if self.decoder.population > 1:
            scores = scores.unflatten(1, (-1, self.decoder.population)).mean(2)
        if self.codewords is None:
            return scores
        return -(scores[:, None] - self.codewords).square().sum(2)

    def _reduce_steps(self, outputs: Tensor) -> Tensor:
        match self.decoder.kind:
            case "entropy":
                entropy = torch.special.entr(outputs.detach().softmax(2)).sum(2, keepdim=True)
                return (outputs * (-self.decoder.temperature * entropy).softmax(0)).sum(0)
            case "softmax":
                return outputs.softmax(2).mean(0)
            case "max":
                return outputs.amax(0)
            case "last":
                return outputs[-1]
        return outputs.mean(0) if self.decoder.kind == "mean" else outputs.sum(0)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores = self(outputs)
        if self.decoder.is_regression:
            return self._compute_regression_loss(scores, targets)
        if self.rmse:
            one_hot = torch.zeros_like(scores).scatter_(1, targets[:, None], 1)
            return (functional.mse_loss(scores, one_hot) + 1e-12).sqrt()
        logits = scores * self.log_sharpness.exp()
        return functional.cross_entropy(logits, targets)

    def _compute_regression_loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        if self.decoder.activation != "none":
            scores = getattr(scores, self.decoder.activation)(1)
        if self.target_offset is not None:
            targets = targets - self.target_offset
        if self.target_scale is not None:
            targets = targets / self.target_scale
        if self.is_batch_normalised and self.training:
            # Otherwise the sampling error of the batch's mean and deviation dominates the loss.
            targets = functional.batch_norm(targets, None, None, training=True)
        return functional.mse_loss(scores, targets.float())
