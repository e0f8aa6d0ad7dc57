"""Starting from a model that has other classes: which of its classes each new one continues."""

import logging
from collections import Counter

from sunet.checkpoint.class_rows import with_classes
from sunet.checkpoint.weights import Weights
from sunet.data.records import read_record_picture, read_truth
from sunet.engine.plan import Plan
from sunet.inference.trained_model import TrainedModel
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)

MOST_READ = 300  # images of each set that are searched for the new classes
EXAMPLES, MOST_PREDICTED = 3, 20  # pictures that are predicted: for each new class, and in all


def inherit(plan: Plan, weights: Weights) -> tuple[Weights, list[int]]:
    """The starting weights in the run's classes, and the channels of those that start anew."""
    old, labels = weights.labels, plan.data.labels
    if old == labels and weights.merged_things == plan.cfg.SUNET.MERGED_THINGS:
        return weights, []
    heirs = find_channels(old, labels) if old else {}
    if old:
        renamed = _find_renamed(plan, weights, old, heirs)
        _log_changes(old, labels, heirs, renamed)
        heirs |= renamed
    new = [labels.channel[c.id] for c in labels.categories if c.id not in heirs]
    if not any(name.startswith(("roi_heads.", "sem_seg_head.")) for name in weights.tensors):
        return weights, new
    return with_classes(weights, plan.cfg, labels, heirs), new


def _find_renamed(
    plan: Plan, weights: Weights, old: LabelSpace, heirs: dict[int, int]
) -> dict[int, int]:
    """A new class continues a dropped one if the model sees that one on most of its pixels.

    Otherwise the dropped class's pixels would fall to the classes that are kept, and spoil them.
    """
    labels = plan.data.labels
    new = {c.id for c in labels.categories if c.id not in heirs} - {UNLABELLED.id}
    dropped = {id for id, channel in old.channel.items() if channel not in heirs.values()}
    if not (new and dropped and weights.config):
        return {}
    model = TrainedModel.load(weights.path, overrides=["MODEL.DEVICE", plan.cfg.MODEL.DEVICE])
    examples: Counter[int] = Counter()
    areas: Counter[int] = Counter()
    votes: Counter[tuple[int, int]] = Counter()
    extents: Counter[int] = Counter()  # of each old class, wherever the model sees it
    predicted = 0
    for dataset in plan.data.train:
        ours = {
            id: labels.categories[c].id for id, c in find_channels(labels, dataset.labels).items()
        }
        for record in dataset.records[:: len(dataset.records) // MOST_READ + 1]:
            truth = read_truth(record, dataset.labels)
            true = {s.id: ours[s.category] for s in truth.segments if ours[s.category] in new}
            if predicted == MOST_PREDICTED or all(examples[c] >= EXAMPLES for c in true.values()):
                continue
            predicted += 1
            examples.update(set(true.values()))
            (found,) = model.segment([model.prepare(read_record_picture(record))])
            seen_as = {segment.id: segment.category for segment in found.segments}
            for (true_id, found_id), pixels in truth.runs.overlaps(found.runs).items():
                if found_id in seen_as:
                    extents[seen_as[found_id]] += pixels
                if true_id in true and found_id in seen_as:
                    areas[true[true_id]] += pixels
                    votes[true[true_id], seen_as[found_id]] += pixels

    renamed: dict[int, int] = {}
    for (ours_id, old_id), pixels in votes.most_common():
        if old_id not in dropped or 2 * pixels <= areas[ours_id]:
            continue
        category, forebear = labels.by_id[ours_id], old.by_id[old_id]
        # Polygon files mark no stuff, so a new name is a thing's unless --stuff says otherwise.
        is_in_doubt = labels.background and plan.cfg.SUNET.DATA.STUFF is None and category.isthing
        if category.isthing == forebear.isthing:
            renamed[ours_id] = old.channel[old_id]
            dropped.remove(old_id)
        elif is_in_doubt and 2 * pixels > extents[old_id]:
            raise InputError(
                f"{weights.source}: the new class {category.name} seems to be its stuff class "
                f"{forebear.name}. Say which classes are stuff with --stuff NAME,..."
            )
    return renamed


def _log_changes(
    old: LabelSpace, labels: LabelSpace, kept: dict[int, int], renamed: dict[int, int]
) -> None:
    def described(category: Category) -> str:
        if category.id in renamed:
            return f"{category.name} (continues {old.categories[renamed[category.id]].name})"
        return f"{category.name} ({'thing' if category.isthing else 'stuff'})"

    classes = [category for category in labels.categories if category != UNLABELLED]
    gone = [c for channel, c in enumerate(old.categories) if channel not in kept.values()]
    for change, names in {
        "kept": [described(category) for category in classes if category.id in kept],
        "new": [described(category) for category in classes if category.id not in kept],
        "dropped": [category.name for category in gone if category != UNLABELLED],
    }.items():
        if names:
            logger.info(f"Classes {change}: {name_some(names, 30)}")
