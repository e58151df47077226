"""The training loop, for a `QatModel` and the pipeline that feeds it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, FaultSpec, layers_of
from hwgen.network.nodes import INPUT
from hwgen.progress import progress
from hwgen.training.batches import Batch, BatchLoader
from hwgen.training.checkpoints import Checkpoint
from hwgen.training.density import DensityConstraint
from hwgen.training.devices import CapturedStep, supports_bfloat16
from hwgen.training.options import FitOptions
from hwgen.training.pipeline_modules import InputNorm, Readout
from hwgen.training.qat.model import QatModel, Taps
from hwgen.training.qat.resampling import FaultResampler
from hwgen_host.pipeline import Pipeline

_WARM_UP_FRACTION = 0.03
_GRADED_FRACTION = 0.75
# With compensation, as fractions of the weights' rate. A zero point moves a whole row at once.
_ZERO_POINT_RATE = 0.05
_SCALE_RATE = 0.2
_CALIBRATION_BATCHES = 20
# On a GPU an epoch can be shorter than writing a checkpoint.
_GPU_CHECKPOINT_SECONDS = 30
# The time per batch is measured between these batches, after the start-up costs.
_TIMED_BATCHES = (5, 25)


@dataclass(frozen=True)
class Schedule:
    """`learning_rate` is for weights that span [−1, 1].

    With `is_compensated` it warms up and then falls linearly to 0. Otherwise each epoch multiplies
    it by `decay`.
    """

    learning_rate: float
    is_compensated: bool
    decay: float = 1.0

    def tabulate_epoch(self, epoch_index: int, epoch_count: int, batch_count: int) -> Tensor:
        """For each batch: the rate's factor, `epoch_index`, and the progress from 0 to 1."""
        total = batch_count * epoch_count
        steps = np.arange(batch_count) + epoch_index * batch_count
        factors = np.full(batch_count, self.decay**epoch_index)
        if self.is_compensated:
            factors = ((steps + 1) / (_WARM_UP_FRACTION * total)).clip(max=1) * (1 - steps / total)
        columns = factors, np.full(batch_count, epoch_index), steps / total
        return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32)


class Trainer(nn.Module):
    """Everything that is trained, and the batches that it is trained on.

    With `searches_cut`, the fragmenter's cut is searched before each of the first two epochs, or
    for every batch if the loader does that. `on_timing` is called once, with the seconds per epoch.
    """

    influence: Tensor  # the fragmenter's saliency and projection maps

    def __init__(
        self,
        qat_model: QatModel,
        loader: BatchLoader,
        readout: Readout,
        options: FitOptions,
        *,
        input_norm: InputNorm | None = None,
        searches_cut: bool = False,
    ) -> None:
        super().__init__()
        self.qat_model, self.readout, self.input_norm = qat_model, readout, input_norm
        self.loader, self.seed, self.device = loader, options.seed, loader.device
        self.regularizers = nn.ModuleList()  # each returns a loss term, given the epoch's index
        self.density_constraint = None
        if options.spike_density is not None:
            self.density_constraint = DensityConstraint(qat_model.network, options.spike_density)
        self.on_timing: Callable[[float], None] | None = None
        self.epoch_losses: list[float] = []
        self._timed_batch_count, self._timing_start = 0, 0.0
        self._uncut_pipeline = loader.pipeline
        self.searches_cut = searches_cut and loader.pipeline.fragmenter is not None
        self.register_buffer("influence", torch.ones(2, *loader.pipeline.input_shape))
        if supports_bfloat16(self.device):
            qat_model.enable_bfloat16()
        self.to(self.device)
        self._apply_influence()

    def forward(
        self,
        frames: Tensor,
        taps: Taps | None = None,
        step_count: int | None = None,
        tap_names: list[str] | None = None,
    ) -> Tensor:
        frames = self.input_norm(frames) if self.input_norm else frames
        return self.qat_model(frames, taps, step_count, tap_names)

    def iterate_calibration_batches(self, count: int = _CALIBRATION_BATCHES) -> Iterator[Batch]:
        return self.loader.iterate_fixed_batches(self.seed, count)

    def inject_faults(self, faults: FaultMap, *, is_compensated: bool) -> None:
        """Enable `faults`. With compensation, zero points absorb the mean that they add."""
        synapses = self.qat_model.synapses
        row_means = {name: synapse.compute_row_means() for name, synapse in synapses.items()}
        self.qat_model.set_faults(faults)
        for name in synapses:
            if is_compensated and faults.layers[name].stuck_mask.any():
                self._compensate_mean(name, row_means[name])

    def resample_faults(self, spec: FaultSpec, *, is_compensated: bool) -> None:
        """Read the weights through a new map of `spec` for each batch."""
        layers = layers_of(self.qat_model.network)
        for layer, ratio in zip(layers, spec.list_ratios(layers), strict=True):
            if not ratio:
                continue
            synapse = self.qat_model.synapses[layer.name]
            row_means = synapse.compute_row_means()
            synapse.resampler = FaultResampler(
                kind=spec.kind,
                ratio_range=spec.ratio_range or (ratio, ratio),
                weight_bits=layer.weight_bits,
                sa0_fraction=spec.sa0_fraction,
                sigma=spec.sigma,
            )
            if is_compensated and spec.kind == "saf":
                self._compensate_mean(layer.name, row_means)

    def _compensate_mean(self, name: str, previous_row_means: Tensor) -> None:
        synapse = self.qat_model.synapses[name]
        synapse.zero_point.detach().add_(synapse.compute_row_means() - previous_row_means)
        synapse.zero_point.requires_grad_()
        synapse.clamp_parameters()

    def fit_epochs(
        self,
        stage: str,
        epochs: range,
        schedule: Schedule,
        checkpoint: Checkpoint | None = None,
        quick_epochs: int = 0,
    ) -> None:
        """Train with a new optimiser.

        Epochs numbered below `quick_epochs` run only one time step. Most of those have graded
        outputs instead of spikes, whose true gradient learns faster than a surrogate does.
        """
        if not epochs:
            return
        optimizer, first_index = self._create_optimizer(schedule), 0
        if checkpoint and (saved := checkpoint.stages.get(stage)):
            self.load_state_dict(saved["trainer"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
            first_index = saved["epochs"]
            self._apply_influence()
        batch_count, loss_sum = self.loader.batch_count, torch.zeros((), device=self.device)
        mode, save_time = None, time.monotonic()
        with progress(None, stage, total=batch_count * (len(epochs) - first_index)) as bar:
            for index, epoch in list(enumerate(epochs))[first_index:]:
                is_quick, is_graded = (
                    epoch < quick_epochs,
                    epoch < int(_GRADED_FRACTION * quick_epochs),
                )
                if mode != (is_quick, is_graded):
                    mode = is_quick, is_graded
                    for neuron in self.qat_model.neurons.values():
                        neuron.is_graded = is_graded
                    run_step = self._create_step(
                        optimizer, loss_sum, 1 if is_quick else None, batch_count * len(epochs)
                    )
                table = schedule.tabulate_epoch(index, len(epochs), batch_count).to(self.device)
                for batch, schedule_row in zip(self._start_epoch(epoch), table, strict=True):
                    run_step(*batch, schedule_row)
                    bar.update()
                    self._measure_timing()
                self.epoch_losses.append(loss := float(loss_sum) / batch_count)
                loss_sum.zero_()
                if not math.isfinite(loss):
                    raise HwgenError(
                        f"training diverged at learning_rate={schedule.learning_rate:g}; lower it"
                    )
                bar.set_postfix_str(f"epoch {epoch + 1}: loss {loss:.3f}", refresh=False)
                is_due = time.monotonic() - save_time > _GPU_CHECKPOINT_SECONDS
                if checkpoint and (self.device.type == "cpu" or is_due or epoch == epochs[-1]):
                    state = {"trainer": self.state_dict(), "epochs": index + 1}
                    checkpoint.save(stage, state | {"optimizer": optimizer.state_dict()["state"]})
                    save_time = time.monotonic()

    def _measure_timing(self) -> None:
        """Count one batch, and report the time per epoch once enough batches have run."""
        self._timed_batch_count += 1
        if self.on_timing is None or self._timed_batch_count not in _TIMED_BATCHES:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        start_time, self._timing_start = self._timing_start, time.perf_counter()
        first, last = _TIMED_BATCHES
        if self._timed_batch_count == last:
            self.on_timing(
                (self._timing_start - start_time) / (last - first) * self.loader.batch_count
            )

    def _start_epoch(self, epoch: int) -> Iterator[Batch]:
        # All of an epoch's randomness depends on its number alone, so a resumed run repeats it.
        rng = np.random.default_rng([self.seed, 3, epoch])
        torch.manual_seed(int(rng.integers(2**62)))
        # A later change of the stored cut would discard what the first layer has learned.
        if self.loader.searches_each_batch or epoch == 1:
            self._measure_influence()
        self.train()
        return self.loader.iterate_epoch(rng)

    def _create_step(
        self,
        optimizer: torch.optim.Optimizer,
        loss_sum: Tensor,
        step_count: int | None,
        total_batches: int,
    ) -> Callable[..., None]:
        compute_loss = partial(
            self.compute_loss, step_count=step_count, total_batches=total_batches
        )

        def run_step(frames: Tensor, targets: Tensor, schedule_row: Tensor) -> None:
            for group in optimizer.param_groups:
                group["lr"] = schedule_row[0] * group["initial_lr"]
            optimizer.zero_grad()
            loss = compute_loss(frames, targets, schedule_row)
            loss.backward()
            optimizer.step()
            self.qat_model.clamp_parameters()
            loss_sum.add_(loss.detach())

        return CapturedStep(run_step, optimizer) if self.device.type == "cuda" else run_step

    def compute_loss(
        self,
        frames: Tensor,
        targets: Tensor,
        schedule_row: Tensor,
        *,
        step_count: int | None,
        total_batches: int,
    ) -> Tensor:
        """The loss with its regularisers. It reads no tensor on the host."""
        constraint, (_, epoch_index, run_progress) = self.density_constraint, schedule_row
        taps: Taps = {}
        if constraint is None:
            loss = self.readout.compute_loss(self(frames, None, step_count), targets)
        else:
            outputs = self(frames, taps, step_count, list(constraint.weights))
            loss = self.readout.compute_loss(outputs, targets)
            loss = loss + constraint(taps, run_progress, total_batches)
        return sum((regularizer(epoch_index) for regularizer in self.regularizers), loss)

    def _create_optimizer(self, schedule: Schedule) -> torch.optim.Optimizer:
        rate, synapses = schedule.learning_rate, self.qat_model.synapses.values()
        rates = {synapse.weight: rate * synapse.full_scale for synapse in synapses}
        for synapse in synapses:
            rates[synapse.zero_point] = rate * synapse.full_scale * _ZERO_POINT_RATE
        default_rate = rate * _SCALE_RATE if schedule.is_compensated else rate
        groups: dict[float, list[Tensor]] = {}
        for parameter in self.parameters():
            if parameter.requires_grad:
                groups.setdefault(rates.get(parameter, default_rate), []).append(parameter)
        return torch.optim.Adam(
            [{"params": parameters, "initial_lr": lr} for lr, parameters in groups.items()],
            betas=(0.9, 0.99 if schedule.is_compensated else 0.999),
            # The default of 1e-8 would dominate the gradient of a weight in integer units.
            eps=1e-8 / max(synapse.full_scale for synapse in synapses),
            fused=True,
        )

    def _measure_influence(self) -> None:
        """Give the fragmenter the loss's saliency and the first layer's weights on each input."""
        if not self.searches_cut:
            return
        # Start from uniform maps, so that a resumed run computes the same.
        self.influence.fill_(1)
        self._apply_influence()
        frames, targets = next(self.iterate_calibration_batches())
        self.train()
        loss = self.readout.compute_loss(self(frames.requires_grad_()), targets)
        self.influence[0] = torch.autograd.grad(loss, frames)[0].abs().mean((0, 1))
        self.influence[1] = self._project_weights()
        self._apply_influence()

    def _apply_influence(self) -> None:
        if self.searches_cut:
            loader = self.loader
            loader.pipeline = self._uncut_pipeline.with_influence(*self.influence.cpu().numpy())
            if not loader.searches_each_batch:
                loader.pipeline = loader.pipeline.with_cut(loader.samples)

    def _project_weights(self) -> Tensor:
        """For each input, the sum of the magnitudes of the weights that it feeds."""
        probe = torch.ones_like(self.influence[:1], requires_grad=True)
        total = probe.sum()
        for synapse in self.qat_model.synapses.values():
            if synapse.node.source == INPUT:
                magnitudes = synapse.compute_centred_weights().detach().abs()
                total = total + synapse.compute_sums(probe, magnitudes).sum()
        return torch.autograd.grad(total, probe)[0][0]

    def reset_rng(self) -> None:
        """Discard the last epoch's random state, which a resumed run does not have."""
        torch.manual_seed(self.seed)
        if self.loader.searches_each_batch:
            self._measure_influence()

    def freeze_statistics(self) -> None:
        """Fix the cut and every statistic at the values that inference uses."""
        self.reset_rng()
        if (loader := self.loader).searches_each_batch:
            loader.pipeline = loader.pipeline.with_cut(loader.samples)
        loader.searches_each_batch = self.searches_cut = False
        self.eval()
        # A stepwise network is trained against its stored statistics, so they must not change.
        if not self.qat_model.is_stepwise:
            self.update_statistics()

    @torch.no_grad()
    def update_statistics(self) -> None:
        """Store batch norm's statistics, and switch to evaluation mode."""
        self.eval()
        batches = (frames for frames, _ in self.iterate_calibration_batches())
        if self.input_norm:
            self.input_norm.update_statistics(inputs := list(batches))
            batches = (self.input_norm(frames) for frames in inputs)
        self.qat_model.update_statistics(batches)

    @torch.no_grad()
    def measure_quality(self, batches: Iterable[Batch]) -> float:
        """The accuracy or, for regression, the negated loss."""
        readout, qualities = self.readout, []
        for frames, targets in batches:
            if readout.decoder.is_regression:
                qualities.append(-readout.compute_loss(self(frames), targets)[None])
            else:
                qualities.append((readout(self(frames)).argmax(1) == targets).float())
        return float(torch.cat(qualities).mean())

    def export_pipeline(self) -> Pipeline:
        if self.input_norm is None:
            return self.loader.pipeline
        return replace(self.loader.pipeline, normaliser=self.input_norm.export_stage())
