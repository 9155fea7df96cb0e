"""The training loop. It is given no way to reach the target domain's scores."""

import logging
import math
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import FdgError
from ..methods.base import Batch, Rule
from ..runtime.hardware import Hardware
from ..runtime.progress import Update
from ..spec.settings import Settings
from .batch_norm import renew_statistics
from .batches import Batches
from .draws import generator
from .feeds import ResidentFeed
from .learner import Learner
from .optimise import learning_rate
from .record import History, Recorder
from .selection import BestValidation, LastStep

log = logging.getLogger(__name__)

# Reading the loss waits for the device, so on a GPU it is read only this often.
_GPU_STEPS_BETWEEN_READS = 50
_RUNNING_MEAN_STEPS = 10  # about what a running mean remembers, at torch's momentum of 0.1


@dataclass(frozen=True)
class Selected:
    step: int
    epoch: int
    rule: str
    is_last_validated: bool = False  # The last validation saw these very weights.


@dataclass(frozen=True)
class Loop:
    settings: Settings
    hardware: Hardware
    learner: Learner
    batches: Batches
    validate: Callable[[], tuple[float, float]]  # accuracy and loss on the sources
    recorder: Recorder
    update: Update

    def run(self) -> tuple[History, Selected]:
        """Trains, and leaves the selected weights in the network."""
        settings, sampler, network = self.settings, self.batches.sampler, self.learner.network
        rule, interval = self._selection()
        history = self._resume(rule)
        read_every = _GPU_STEPS_BETWEEN_READS if self.hardware.is_cuda else 1
        started = time.monotonic() - history.seconds
        unread_loss = torch.zeros((), device=self.hardware.device)

        network.train()
        with closing(self.batches(range(history.step, history.total_steps))) as batches:
            while history.step < history.total_steps and not rule.stopped:
                self._seed_step(history.step)
                lr = learning_rate(settings, history.step, sampler.steps_per_epoch, history.total_steps)
                unread_loss += self._step(next(batches), lr)
                rule.after_step(network)
                history.step += 1
                validates = history.step % interval == 0 or history.step == history.total_steps
                if not validates and history.step % read_every:
                    continue
                for loss, logged in self.hardware.gather((unread_loss.item(), self.learner.logged.take())):
                    history.loss_sum += loss / self.hardware.ranks
                    history.add_logged(logged)
                unread_loss.zero_()
                _require_finite(history.loss_sum, history.step)
                if validates:
                    self._validate(history, rule, lr)
                history.seconds = time.monotonic() - started
                if self.recorder.checkpoint_is_due(validated=validates):
                    self.recorder.save(history, learner=self.learner.state_dict(), rule=vars(rule))
                self.recorder.write_progress(history, sampler.share_done(history.step))
                self.update(history.step, history.total_steps, history.status)

        step, description = rule.restore(network)
        if rule.averages:  # Such weights need statistics of their own.
            log.info("Selected: %s.", description)
            renew_statistics(network, self.batches, self.hardware)
        epoch = math.ceil(step / sampler.steps_per_epoch)
        return history, Selected(step, epoch, description, is_last_validated=not rule.averages and step == history.step)

    def _selection(self) -> tuple[Rule, int]:
        for method in self.learner.methods:
            if method.overrides("selection"):
                return method.selection()
        rule = BestValidation() if self.settings.select == "best" else LastStep()
        return rule, self.settings.validate_every or self.batches.sampler.steps_per_epoch

    def _step(self, batch: Batch, lr: float) -> Tensor:
        try:
            return self.learner.step(batch, lr)
        except torch.OutOfMemoryError:
            advice = "Lower --batch-size."
            if isinstance(self.batches.feed, ResidentFeed):
                advice = "The stored images take some of it: add --stream, which leaves the run as it is."
            if self.learner.has_graph:
                advice += " --no-cuda-graph frees some too."
            raise FdgError(
                f"A batch of {len(batch.labels)} images does not fit the device's memory. {advice}"
            ) from None
        except RuntimeError as error:
            if not self.hardware.compile or not re.search("double backward|create_graph", str(error)):
                raise
            raise FdgError(
                "A method takes a second derivative, which torch cannot compile. Leave out --compile."
            ) from None
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise FdgError(
                f"This backbone cannot train on one image at a time ({error}). Raise --batch-size."
            ) from None

    def _resume(self, rule: Rule) -> History:
        state = self.recorder.load()
        if state is None:
            return History(total_steps=self.batches.sampler.total_steps, precisions=[self.hardware.precision])
        self.learner.load_state_dict(state["learner"])
        vars(rule).update(state["rule"])
        history = History(**state["history"])
        log.info("Resuming at step %d of %d.", history.step, history.total_steps)
        if history.precisions[-1:] != [self.hardware.precision]:
            history.precisions.append(self.hardware.precision)
        if note := history.precision_note:
            log.warning("%s", note)
        return history

    def _seed_step(self, step: int) -> None:
        """Dropout and the feature methods draw from torch's generators."""
        seed = int(generator(self.settings.seed, "network", step, self.hardware.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.hardware.is_cuda:
            torch.cuda.manual_seed(seed)

    def _validate(self, history: History, rule: Rule, lr: float) -> None:
        network = self.learner.network
        is_disturbed = any(method.disturbs_batch_norm for method in self.learner.methods)
        if is_disturbed or self.settings.batch_norm == "originals":
            renew_statistics(network, self.batches, self.hardware, _RUNNING_MEAN_STEPS)
        self.hardware.broadcast_from_rank_0(list(network.buffers()))
        accuracy, loss = self.validate()
        _require_finite(loss, history.step)
        rule.after_validation(network, history.step, accuracy, loss)
        steps = history.step - (history.metrics[-1]["step"] if history.metrics else 0)
        history.metrics.append(
            {
                "step": history.step,
                "epoch": history.step / self.batches.sampler.steps_per_epoch,
                "lr": lr,
                "train_loss": history.loss_sum / steps,
                "val_loss": loss,
                "val_accuracy": accuracy,
            }
            # JSON has no infinity and no NaN.
            | {name: total / count for name, (total, count) in history.logged.items() if math.isfinite(total)}
        )
        history.loss_sum, history.logged = 0.0, {}
        self.recorder.write_metrics(history)
        network.train()


def _require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise FdgError(f"The loss is not finite ({loss}) at step {step}, so the run stopped. Try a lower --lr.")
