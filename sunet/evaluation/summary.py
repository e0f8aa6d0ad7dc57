"""What scoring a data set found, and how far it can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sunet.data.records import Dataset
from sunet.evaluation.bootstrap import Resampled, draw_images, interval
from sunet.evaluation.pq import Outcome, Results, resampled_quality, summarize, tally
from sunet.structures.labels import UNLABELLED
from sunet.structures.segments import Panoptic
from sunet.utils.errors import name_some

FEW_SEGMENTS = 10  # With fewer, one match moves a class's PQ by about ten points or more.


@dataclass
class Evaluation:
    """One prediction of a data set, scored.

    Attributes:
        outcomes: what became of each image's segments.
        prediction_of: gives the prediction of at least the worst images, by their position.
        other_results: the scores of tasks other than "panoptic_seg".
        resamplers: give those scores on (B, images) draws of the images.
        foreign_classes: predicted classes that the data set lacks, which were taken as void.
        against: another prediction of the same images, to compare with.
    """

    dataset: Dataset = field(repr=False)
    outcomes: list[list[Outcome]] = field(repr=False)
    prediction_of: Callable[[int], Panoptic] = field(repr=False)
    other_results: Results = field(default_factory=dict)
    resamplers: Sequence[Callable[[np.ndarray], Resampled]] = field(default=(), repr=False)
    foreign_classes: Sequence[str] = ()
    against: "Evaluation | None" = None

    @cached_property
    def all_outcomes(self) -> list[Outcome]:
        return [outcome for image in self.outcomes for outcome in image]

    @cached_property
    def results(self) -> Results:
        """The scores by task, as Detectron2's evaluators return them."""
        panoptic = summarize(self.all_outcomes, self.dataset.labels)
        return {"panoptic_seg": panoptic, **self.other_results}

    @property
    def scores(self) -> dict[str, float]:
        """The scores of all tasks: "PQ", "PQ-road", "AP", "mIoU" and so on."""
        return {name: score for task in self.results.values() for name, score in task.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each headline score. One image gives none."""
        return {name: interval(values) for name, values in self._resampled.items()}

    @property
    def difference(self) -> dict[str, dict[str, float]] | None:
        """Each headline score less that of `against`, with an interval from the same draws."""
        if self.against is None:
            return None
        ours, theirs, other_draws = self.scores, self.against.scores, self.against._resampled
        return {
            name: {"difference": ours[name] - theirs[name]}
            | dict(zip(("low", "high"), interval(values - other_draws[name])))
            for name, values in self._resampled.items()
        }

    @cached_property
    def rare_classes(self) -> dict[str, int]:
        """How many true segments there are of each class that has too few to judge it by."""
        labels, tallies = self.dataset.labels, tally(self.all_outcomes)
        counts = {
            labels.unique_name(c): tallies[c.id].tp + tallies[c.id].fn if c.id in tallies else 0
            for c in labels.categories
            if c != UNLABELLED
        }
        return {name: count for name, count in counts.items() if count < FEW_SEGMENTS}

    def caveats(self, most: int) -> list[str]:
        """What the scores cannot tell, in sentences that each name at `most` so many classes."""
        rare = self.rare_classes
        named = {
            "These images have no {}, so finding them is not tested.": [
                name for name, count in rare.items() if not count
            ],
            "Too few segments for a reliable score: {}.": [
                f"{name} ({count})" for name, count in rare.items() if count
            ],
            "The truth has no class {}, so those predictions count as void.": self.foreign_classes,
        }
        return [text.format(name_some(names, most)) for text, names in named.items() if names]

    @cached_property
    def _resampled(self) -> Resampled:
        draws = draw_images(len(self.outcomes))
        resampled = resampled_quality(self.outcomes, self.dataset.labels, draws)
        for resample in self.resamplers:
            resampled |= resample(draws)
        return {
            name: values if len(self.outcomes) > 1 else values * np.nan
            for name, values in resampled.items()
            if not np.isnan(self.scores[name])
        }
