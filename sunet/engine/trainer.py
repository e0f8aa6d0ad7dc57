"""The trainer behind `train_net.py` and `sunet train`."""

import logging
import statistics
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, SimpleTrainer, TrainerBase, hooks
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.layers import CNNBlockBase, FrozenBatchNorm2d
from detectron2.utils import comm
from torch import nn

from sunet.checkpoint.loading import load_exactly, warm_start
from sunet.checkpoint.weights import describe_model
from sunet.data.loaders import train_batches
from sunet.engine import solver
from sunet.engine.evaluation import evaluate_all
from sunet.engine.hooks import Progress, SaveOnSignal
from sunet.engine.plan import Plan, plan_run
from sunet.engine.run_folder import BEST, FINAL, RunFolder
from sunet.inference.backends.torch_network import build_network
from sunet.inference.trained_model import TrainedModel
from sunet.modeling.backbones.pb_resnet import last_conv
from sunet.utils.logs import log_to_file

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False, user_keys: Collection[str] = ()) -> dict[str, Any]:
    """Train, and return the final results on `DATASETS.TEST`."""
    plan = plan_run(cfg, resume, user_keys)
    comm.synchronize()  # every process has seen the folder before any writes to it
    with log_to_file(plan.cfg.OUTPUT_DIR, comm.get_rank()):
        return Trainer(plan).train()


class Trainer(DefaultTrainer):
    """Detectron2's trainer with our data and checkpoints. It resumes exactly, on CPUs too."""

    build_optimizer = staticmethod(solver.build_optimizer)
    build_lr_scheduler = staticmethod(solver.build_lr_scheduler)

    def __init__(self, plan: Plan) -> None:
        # `DefaultTrainer.__init__` wraps the model for GPUs only, and offers no way round that.
        TrainerBase.__init__(self)
        self.plan = plan
        self.cfg = cfg = self.auto_scale_workers(plan.cfg, comm.get_world_size())
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.results: dict[str, Any] = {}
        self.best_pq = self.folder.best_pq()
        self.signals = SaveOnSignal(self._save_step)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK

        torch.manual_seed(cfg.SEED)
        self.network = build_network(cfg)
        state = self._load_weights()
        self.start_iter = state["iteration"] + 1 if state else 0
        optimizer = self.build_optimizer(cfg, self.network)
        batches = train_batches(cfg, plan.train_sets, plan.labels, self.start_iter)
        self._trainer = SimpleTrainer(_distribute(self.network), batches, optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.register_hooks(self.build_hooks())
        if state:
            self.load_state_dict(state)

    def _load_weights(self) -> dict[str, Any] | None:
        """Returns the trainer's state, if the run resumes."""
        weights = self.plan.weights
        if weights is None:
            _steady_random_backbone(self.network)
        elif self.plan.resumes:
            load_exactly(self.network, weights)
            logger.info(f"Resuming from {weights.source}")
            return weights.trainer
        else:
            warm_start(self.network, weights)
        return None

    def build_hooks(self) -> list[HookBase]:
        steps = [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            Progress(),
            hooks.CallbackHook(after_step=lambda _: self._evaluate_and_save()),
            self.signals,
        ]
        if comm.is_main_process():
            steps.append(hooks.PeriodicWriter(self.build_writers(), period=20))
        return steps

    def train(self) -> dict[str, Any]:
        cfg = self.cfg
        if comm.is_main_process():
            (self.folder.path / "config.yaml").write_text(cfg.dump(), encoding="utf-8")
            self.folder.remove_unfinished_saves()
        images = sum(len(dataset.records) for dataset in self.plan.train_sets)
        logger.info(
            f"Training on {images} images with {len(self.plan.labels.things)} thing and "
            f"{len(self.plan.labels.stuff)} stuff classes: {self.max_iter} steps of "
            f"{cfg.SOLVER.IMS_PER_BATCH}, {self.network.precision} on {self.network.device}, "
            f"seed {cfg.SEED}"
        )
        try:
            if self.start_iter >= self.max_iter:
                logger.info(f"The run has already taken {self.start_iter} steps")
                self._finish()
            else:
                TrainerBase.train(self, self.start_iter, self.max_iter)
        finally:
            self.data_loader.close()
        return self.results

    def run_step(self) -> None:
        # Seeded per step, so that a checkpoint needs no generator states to resume exactly.
        seeds = np.random.SeedSequence([self.cfg.SEED, comm.get_rank(), self.iter])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        super().run_step()

    def state_dict(self) -> dict[str, Any]:
        """Detectron2 0.6 drops the optimiser's state; later versions keep it under this key."""
        self._trainer.iter = self.iter
        own = {"_trainer": self._trainer.state_dict(), "parameters": self._optimised_names()}
        return TrainerBase.state_dict(self) | own | {"processes": comm.get_world_size()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates come from the config, which may have been given more steps since."""
        self.iter = state["iteration"]
        # The optimiser's state goes by position, which a change of its groups would shift.
        by_position = state["_trainer"]["optimizer"]["state"]
        by_name = {state["parameters"][n]: moments for n, moments in by_position.items()}
        kept = {
            n: by_name[name] for n, name in enumerate(self._optimised_names()) if name in by_name
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": kept})
        self.scheduler.last_epoch = min(self.iter + 1, self.max_iter - 1)
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr()):
            group["lr"] = rate

    def _optimised_names(self) -> list[str]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return [names[p] for group in self.optimizer.param_groups for p in group["params"]]

    def _evaluate_and_save(self) -> None:
        done = self.iter + 1

        def due(period: int) -> bool:
            return period > 0 and done % period == 0

        evaluates = due(self.cfg.TEST.EVAL_PERIOD) and done < self.max_iter
        # While several processes evaluate, a signal to one of them cannot make the main one save.
        if due(self.cfg.SOLVER.CHECKPOINT_PERIOD) or (evaluates and comm.get_world_size() > 1):
            self._save_step()
        if done == self.max_iter:
            self._finish()
        elif evaluates:
            self._evaluate(final=False)

    def _finish(self) -> None:
        self._save(FINAL)
        logger.info(f"Saved {self.folder.path / FINAL}")
        self._evaluate(final=True)

    def _evaluate(self, final: bool) -> None:
        if not self.plan.test_sets:
            return
        model = TrainedModel.snapshot(self.network, self.cfg, self.plan.labels)
        out = self.folder.path / "inference" if final else None
        with self.signals.at_once():
            self.results = evaluate_all(model, self.plan.test_sets, out)
        if comm.is_main_process():
            scores = flatten_results_dict(self.results)
            if hasattr(self, "storage"):
                self.storage.put_scalars(**scores, smoothing_hint=False)
            pq = statistics.fmean(v for k, v in scores.items() if k.endswith("panoptic_seg/PQ"))
            if pq > self.best_pq:
                self.best_pq = pq
                self._save(BEST)
        comm.synchronize()

    def _save_step(self) -> None:
        self._save(f"model_{self.iter:07d}.pth")
        if comm.is_main_process():
            self.folder.prune(self.cfg.SUNET.KEEP_CHECKPOINTS)

    def _save(self, name: str) -> None:
        if not comm.is_main_process():
            return
        content = describe_model(self.plan.cfg, self.plan.labels)
        content |= {"model": self.network.state_dict(), "iteration": self.iter}
        if not all(tensor.isfinite().all() for tensor in content["model"].values()):
            raise FloatingPointError(f"The weights became infinite or NaN at step {self.iter + 1}")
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


def _steady_random_backbone(network: nn.Module) -> None:
    """Frozen norms do not normalise random weights. Damp each residual branch, or it diverges."""
    norms = [
        getattr(last_conv(block), "norm", None)
        for block in network.modules()
        if isinstance(block, CNNBlockBase) and hasattr(block, "shortcut")
    ]
    if frozen := [norm for norm in norms if isinstance(norm, FrozenBatchNorm2d)]:
        logger.warning(
            "MODEL.WEIGHTS is empty, so the backbone is random while its norms are frozen, and it "
            'will learn poorly. Give pretrained weights, or set MODEL.RESNETS.NORM "BN" and '
            "MODEL.BACKBONE.FREEZE_AT 0"
        )
        for norm in frozen:
            norm.weight.fill_(0.1)
