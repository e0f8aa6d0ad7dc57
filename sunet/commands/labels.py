"""The commands that need no model. They do not import torch, which takes seconds."""

import json
import logging
from argparse import Namespace
from dataclasses import replace

from sunet.commands import read_options
from sunet.data.catalog import open_dataset, own_validation_split
from sunet.data.checks import check_stuff_names
from sunet.data.survey import survey
from sunet.evaluation.pq import summarize
from sunet.evaluation.report import write_report
from sunet.evaluation.scoring import Comparison
from sunet.evaluation.tables import format_results, without_nan
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


def score(args: Namespace) -> None:
    comparison = Comparison(args.truth, args.prediction, read_options(args))
    truth, outcomes = comparison.truth, comparison.outcomes()
    scores = summarize((outcome for image in outcomes for outcome in image), truth.labels)
    results = {"panoptic_seg": scores}
    print(json.dumps(without_nan(scores)) if args.json else format_results(results))
    if args.out:
        page = write_report(args.out, truth, outcomes, comparison.prediction, results)
        logger.info(f"\nReport: {page}")


def check(args: Namespace) -> None:
    options = read_options(args, split="train", whole=True)
    dataset = open_dataset(args.data, options)
    check_stuff_names([dataset], options)
    splits = {"": dataset}
    if validation := own_validation_split(dataset, replace(options, known=dataset.labels)):
        splits = {"train": dataset, "val": validation}
    problems = sum(survey(split, args.out and args.out / name) for name, split in splits.items())
    if problems:
        raise InputError(f"{args.data} has {problems} problem{'s' * (problems > 1)}")
    logger.info("No problems found")
