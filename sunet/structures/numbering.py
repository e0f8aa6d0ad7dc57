"""Every way in which classes are numbered between a data set and a network's outputs.

A model has S stuff and K thing classes.

    class           0 .. S + K − 1, stuff first: the position in `LabelSpace.categories`
    thing index     0 .. K − 1, as the detector counts; thing k is class S + k
    channel         of the semantic logits: the class, or S for all things if they are merged
    head channel    the same, but a head with merged things has their channel first
    owner           of a pixel during fusion: 0 for void, 1 + s for stuff, 1 + S + i for object i
    reported class  the position in the label space of the outputs, which may be a data set's
    category id     that label space's own id
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace

NO_CLASS = -1


@dataclass(frozen=True)
class Numbering:
    """Converts between the numberings of one model's classes.

    Attributes:
        labels: the classes that the outputs report, if their names are known.
        positions: each of the model's classes in `labels`, or `NO_CLASS` if it is not there.
    """

    num_stuff: int
    num_things: int
    merged_things: bool = False
    labels: LabelSpace | None = None
    positions: tuple[int, ...] | None = None

    @classmethod
    def of(cls, labels: LabelSpace, merged_things: bool = False) -> "Numbering":
        """For a model that learns these classes and reports them."""
        merged = merged_things and bool(labels.things)
        return cls(len(labels.stuff), len(labels.things), merged).viewed_as(labels, labels)

    def viewed_as(self, own: LabelSpace, reported: LabelSpace) -> "Numbering":
        """The model of the `own` classes, reporting only those that `reported` has too."""
        known = {k: reported.channel[id] for id, k in find_channels(own, reported).items()}
        positions = tuple(known.get(k, NO_CLASS) for k in range(len(own)))
        return replace(self, labels=reported, positions=positions)

    @property
    def num_channels(self) -> int:
        return self.num_stuff + (1 if self.merged_things else self.num_things)

    @property
    def first_object(self) -> int:
        """The owner of object 0."""
        return 1 + self.num_stuff

    def channels(self, classes: Tensor) -> Tensor:
        """Classes -> channels. Negative values, which mark ignored pixels, stay."""
        return classes.clamp(max=self.num_stuff) if self.merged_things else classes

    def thing_channels(self, things: Tensor) -> Tensor:
        """Thing indices -> channels."""
        return self.channels(things + self.num_stuff)

    def from_head(self, logits: Tensor) -> Tensor:
        """(B, C, h, w) logits by head channel -> by channel."""
        return logits.roll(-1, dims=1) if self.merged_things else logits

    def to_head(self, channels: Tensor) -> Tensor:
        """Channels -> head channels."""
        return (channels + 1) % self.num_channels if self.merged_things else channels

    def stuff_owners(self, channels: Tensor) -> Tensor:
        """Channels -> owners, with void where the channel is a thing's."""
        return (channels + 1).masked_fill(channels >= self.num_stuff, 0)

    def owner_classes(self, things: Tensor) -> Tensor:
        """The thing indices of N objects -> (1 + S + N,) the class of each owner."""
        void_and_stuff = torch.arange(NO_CLASS, self.num_stuff, device=things.device)
        return torch.cat([void_and_stuff, things + self.num_stuff])

    def reported(self, classes: Tensor) -> Tensor:
        """Classes -> reported classes. Hidden ones and "(unlabelled)" become `NO_CLASS`."""
        if self.labels is None or self.positions is None:
            return classes
        unlabelled = self.labels.channel.get(UNLABELLED.id)
        table = [NO_CLASS if position == unlabelled else position for position in self.positions]
        return _look_up([NO_CLASS, *table], classes + 1)

    def never_reported(self) -> list[str]:
        """The names of the reported classes that the model does not have."""
        known, categories = set(self.positions or ()), self.labels.categories if self.labels else ()
        return [c.name for n, c in enumerate(categories) if n not in known and c != UNLABELLED]

    def split(self, reported: Tensor) -> tuple[Tensor, Tensor]:
        """Reported classes -> whether each is a thing, and its index among things or stuff."""
        num_stuff = len(self.labels.stuff) if self.labels else self.num_stuff
        is_thing = reported >= num_stuff
        return is_thing, reported - num_stuff * is_thing

    def category_ids(self, reported: Tensor) -> Tensor:
        """Reported classes -> category ids."""
        assert self.labels is not None
        return _look_up([category.id for category in self.labels.categories], reported)

    def reported_things(self, things: Tensor) -> Tensor:
        """The box head's classes -> reported classes."""
        return self.reported(things + self.num_stuff)

    def reported_channels(self) -> list[int]:
        """For each channel, the channel that a model of the reported classes would have.

        A hidden class is "(unlabelled)" where the reported classes have that, and else `NO_CLASS`.
        """
        if self.labels is None or self.positions is None:
            return list(range(self.num_channels))
        hidden = self.labels.channel.get(UNLABELLED.id, NO_CLASS)
        channels = [hidden if position == NO_CLASS else position for position in self.positions]
        if self.merged_things:
            channels[self.num_stuff :] = [len(self.labels.stuff) if self.labels.things else hidden]
        return channels


def _look_up(table: list[int], indices: Tensor) -> Tensor:
    return torch.tensor(table, device=indices.device)[indices]
