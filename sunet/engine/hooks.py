"""What happens between training steps."""

import datetime
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from sunet.utils.errors import Stopped
from sunet.utils.system import STOP_SIGNALS, handling

logger = logging.getLogger(__name__)


class SaveOnSignal(HookBase):
    """On SIGTERM or Ctrl-C, finish the step, save and stop. A second Ctrl-C stops at once."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.save = save
        self.received = 0
        self.stops_at_once = False
        self.handlers = ExitStack()

    def before_train(self) -> None:
        self.handlers.enter_context(handling(STOP_SIGNALS, self._note))

    def _note(self, number: int, _frame: Any) -> None:
        # A launcher passes its own signal on, so among several processes a second one is usual.
        if self.received == number == signal.SIGINT and comm.get_world_size() == 1:
            raise KeyboardInterrupt
        self.received = number
        if self.stops_at_once:
            self.stops_at_once = False
            self._save_and_stop(number)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Stop without delay inside this block. It is for long work that leaves the weights as
        they are, and for which a job that is being pre-empted cannot wait."""
        self.after_step()
        self.stops_at_once = True
        try:
            yield
        finally:
            self.stops_at_once = False

    def after_step(self) -> None:
        if number := max(comm.all_gather(self.received)):
            self._save_and_stop(number)

    def _save_and_stop(self, number: int) -> None:
        self.save()
        logger.info(f"Stopped and saved after step {self.trainer.iter + 1}; --resume continues")
        raise Stopped(number)

    def after_train(self) -> None:
        self.handlers.close()


class Progress(HookBase):
    """A short line every few seconds. Every loss is in log.txt, metrics.json and TensorBoard."""

    SECONDS = 10

    def __init__(self) -> None:
        self.last_written = time.monotonic()

    def after_step(self) -> None:
        histories = self.trainer.storage.histories()
        done, steps = self.trainer.iter + 1, self.trainer.max_iter
        due = done == steps or time.monotonic() - self.last_written > self.SECONDS
        if not (due and comm.is_main_process()):
            return
        self.last_written = time.monotonic()
        line = f"step {done}/{steps}  loss {histories['total_loss'].median(20):.3f}"
        if "time" in histories:
            pace = histories["time"].avg(200)
            left = datetime.timedelta(seconds=round(pace * (steps - done)))
            line += f"  {pace:.2f} s/step  time left {left}"
        logger.info(line)
