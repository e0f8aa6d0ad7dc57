"""The trainer behind `train_net.py`, `sunet train` and `sunet.train`."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from detectron2.utils.file_io import PathManager
from detectron2.utils.registry import Registry
from torch import nn

from sunet.checkpoint.sources import BEST, FINAL
from sunet.checkpoint.stored import Description
from sunet.data.fingerprints import pack
from sunet.data.loaders import train_batches
from sunet.engine import solver
from sunet.engine.evaluation import evaluate_all
from sunet.engine.hooks import Progress, SaveOnSignal
from sunet.engine.initialization import initial_network
from sunet.engine.plan import Plan, plan_run
from sunet.engine.run_folder import RunFolder
from sunet.engine.step import ScalingTrainer
from sunet.engine.validation import rescore_best, validation_pq
from sunet.evaluation.curves import History
from sunet.inference.trained_model import TrainedModel
from sunet.io.files import one_writer
from sunet.utils.errors import InputError, registered
from sunet.utils.logs import log_to_file

logger = logging.getLogger(__name__)

# An entry takes the config, and returns one of Detectron2's `EventWriter`s.
WRITER_REGISTRY = Registry("SUNET_WRITER")
CURVE_POINTS = 200  # of the loss, in the report


@dataclass(frozen=True)
class Run:
    """A finished training run.

    Attributes:
        checkpoint: its last weights.
        scores: theirs on the validation data, such as "PQ", "PQ-road", "AP" and "mIoU". They are
            means if there are several validation sets, and absent if there is none.
    """

    folder: Path
    checkpoint: Path
    scores: dict[str, float]


def train(cfg: CfgNode, resume: bool = False, steps: int | None = None) -> Run:
    """Call it in every process. `steps` fits the config's schedule into that many."""
    out = Path(cfg.OUTPUT_DIR)
    PathManager.set_logging(False)  # iopath's telemetry is broken, and logs a traceback.
    with ExitStack() as stack:
        lock = one_writer(out) if comm.is_main_process() else ExitStack()
        if existed := out.exists():
            stack.enter_context(lock)
        plan = plan_run(cfg, resume, steps)
        if not existed:  # A run that is refused leaves no folder behind.
            stack.enter_context(lock)
            RunFolder(out).refuse_if_used()
        comm.synchronize()  # Every process has seen the folder before any writes to it.
        with log_to_file(out, comm.get_rank()):
            return Trainer(plan).train()


class Trainer(DefaultTrainer):
    """Detectron2's trainer with our data and checkpoints. It resumes exactly, on CPUs too."""

    build_optimizer = staticmethod(solver.build_optimizer)
    build_lr_scheduler = staticmethod(solver.build_lr_scheduler)

    def __init__(self, plan: Plan) -> None:
        # `DefaultTrainer.__init__` wraps the model for GPUs only, and offers no way round that.
        TrainerBase.__init__(self)
        self.plan, data = plan, plan.data
        self.cfg = cfg = self.auto_scale_workers(plan.cfg, comm.get_world_size())
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.description = Description(plan.cfg, data.labels, pack(data.seen)).to_json()
        self.scores: dict[str, float] = {}
        self.best_pq = -math.inf
        self.history: dict[str, list[tuple[int, float]]] = {"loss": [], "pq": []}
        self.signals = SaveOnSignal(self._save_step)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK

        self.network = initial_network(plan, cfg)
        state = plan.weights.trainer if plan.weights and plan.resumes else None
        self.start_iter = self.steps_done = state["iteration"] + 1 if state else 0
        optimizer = self.build_optimizer(cfg, self.network)
        batches = train_batches(cfg, data.train, data.labels, self.start_iter)
        scaler = torch.amp.GradScaler(
            self.network.device.type, enabled=self.network.precision == "fp16"
        )
        self._trainer = ScalingTrainer(_distribute(self.network), batches, optimizer, scaler)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.register_hooks(self.build_hooks())
        if state:
            self.load_state_dict(state)

    def build_hooks(self) -> list[HookBase]:
        steps = [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            Progress(),
            hooks.CallbackHook(after_step=lambda _: self._validate_and_save()),
            self.signals,
        ]
        if comm.is_main_process():
            steps.append(hooks.PeriodicWriter(self.build_writers(), period=20))
        return steps

    def build_writers(self) -> list[EventWriter]:
        own = [
            registered(WRITER_REGISTRY, name, "SUNET.WRITERS") for name in self.cfg.SUNET.WRITERS
        ]
        return super().build_writers() + [build(self.cfg) for build in own]

    def train(self) -> Run:
        cfg, data = self.cfg, self.plan.data
        if comm.is_main_process():
            self.folder.save_config(cfg)
            self.folder.remove_unfinished_saves()
        images = sum(len(dataset.records) for dataset in data.train)
        things = len(data.labels.things)
        logger.info(
            f"Training on {images} images with {things} thing and "
            f"{len(data.labels.to_json()) - things} stuff classes: {self.max_iter} steps of "
            f"{cfg.SOLVER.IMS_PER_BATCH}, {self.network.precision} on {self.network.device}, "
            f"seed {cfg.SEED}"
        )
        with self._saving_on_failure():
            if self.plan.resumes and data.validation:
                self.best_pq = rescore_best(self.folder, cfg, data.validation)
            if self.start_iter >= self.max_iter:
                logger.info(f"The run has already taken {self.start_iter} steps")
                self._finish()
            else:
                TrainerBase.train(self, self.start_iter, self.max_iter)
        return Run(self.folder.path, self.folder.path / FINAL, self.scores)

    def run_step(self) -> None:
        # Each step is seeded, so that a checkpoint needs no generator states to resume exactly.
        seeds = np.random.SeedSequence([self.cfg.SEED, comm.get_rank(), self.iter])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        super().run_step()
        self.steps_done = self.iter + 1

    def state_dict(self) -> dict[str, Any]:
        """Detectron2 0.6 drops the optimiser's state; later versions keep it under "_trainer"."""
        self._trainer.iter = self.iter
        return TrainerBase.state_dict(self) | {
            "iteration": self.steps_done - 1,
            "_trainer": self._trainer.state_dict(),
            "parameters": self._optimised_names(),
            "processes": comm.get_world_size(),
            "scaler": self._trainer.scaler.state_dict(),
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates come from the config, which may have been given more steps since."""
        self.iter, self.history = state["iteration"], state.get("history", self.history)
        # The optimiser's state goes by position, which a change of its groups would shift.
        by_position = state["_trainer"]["optimizer"]["state"]
        by_name = {state["parameters"][n]: moments for n, moments in by_position.items()}
        kept = {
            n: by_name[name] for n, name in enumerate(self._optimised_names()) if name in by_name
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": kept})
        if state.get("scaler"):
            self._trainer.scaler.load_state_dict(state["scaler"])
        self.scheduler.last_epoch = min(self.iter + 1, self.max_iter - 1)
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr()):
            group["lr"] = rate

    def _optimised_names(self) -> list[str]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return [names[p] for group in self.optimizer.param_groups for p in group["params"]]

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """A picture that has gone bad, a dead loader or a full GPU costs no finished step."""
        try:
            yield
        except (InputError, RuntimeError):
            if self.start_iter < self.steps_done < self.max_iter:
                self._save_step()
                logger.warning(f"Saved after step {self.steps_done}; --resume continues")
            if self._trainer.stopped_together:  # A launcher would kill the one that is saving.
                comm.synchronize()
            raise
        finally:
            self.data_loader.close()

    def _validate_and_save(self) -> None:
        def due(period: int) -> bool:
            return period > 0 and self.steps_done % period == 0

        is_last = self.steps_done == self.max_iter
        period = math.ceil(self.max_iter / CURVE_POINTS)
        if comm.is_main_process() and (due(period) or is_last):
            loss = self.storage.history("total_loss").avg(max(period, 20))
            self.history["loss"].append((self.steps_done, float(loss)))
        validates = due(self.cfg.TEST.EVAL_PERIOD) and self.plan.data.validation and not is_last
        # While several processes validate, a signal to one of them cannot make the main one save.
        if due(self.cfg.SOLVER.CHECKPOINT_PERIOD) or (validates and comm.get_world_size() > 1):
            self._save_step()
        if is_last:
            self._finish()
        elif validates:
            with self.signals.at_once():
                pq = validation_pq(self._snapshot(), self.plan.data.validation)
            logger.info(f"step {self.steps_done}/{self.max_iter}  validation PQ {pq:.1f}")
            self._note_validation(pq)

    def _finish(self) -> None:
        self._save(FINAL)
        logger.info(f"Saved {self.folder.path / FINAL}")
        if datasets := self.plan.data.validation:
            history = History(self.history["loss"], self.history["pq"])
            with self.signals.at_once():
                self.scores = evaluate_all(
                    self._snapshot(), datasets, self.folder.path / "inference", history
                )
            self._note_validation(self.scores.get("PQ", math.nan))

    def _snapshot(self) -> TrainedModel:
        return TrainedModel.snapshot(self.network, self.cfg, self.plan.data.labels)

    def _note_validation(self, pq: float) -> None:
        if comm.is_main_process():
            self.history["pq"].append((self.steps_done, pq))
            if pq > self.best_pq:
                self.best_pq = pq
                self._save(BEST)
        comm.synchronize()

    def _save_step(self) -> None:
        self._save(f"model_{self.steps_done - 1:07d}.pth")
        if comm.is_main_process():
            self.folder.prune(self.cfg.SUNET.KEEP_CHECKPOINTS)

    def _save(self, name: str) -> None:
        if not comm.is_main_process():
            return
        tensors = self.network.state_dict()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise FloatingPointError(
                f"The weights became infinite or NaN at step {self.steps_done}"
            )
        content = self.description | {"model": tensors, "iteration": self.steps_done - 1}
        content |= {"pq": self.best_pq} if name == BEST else {"trainer": self.state_dict()}
        self.folder.save(name, content)


def _distribute(network: nn.Module) -> nn.Module:
    if comm.get_world_size() == 1:
        return network
    on_gpu = next(network.parameters()).is_cuda
    return nn.parallel.DistributedDataParallel(
        network,
        device_ids=[torch.cuda.current_device()] if on_gpu else None,
        broadcast_buffers=False,
    )
