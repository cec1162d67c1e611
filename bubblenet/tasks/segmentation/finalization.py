"""Average the best checkpoints, write their bundle, and only then open the test set."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.data.volumes.case import REGIONS, Case
from bubblenet.data.volumes.nifti_io import Levels
from bubblenet.ensembles.bundle_files import write_bundle_files
from bubblenet.ensembles.members import read_verified_checkpoint
from bubblenet.experiment.multi_fidelity import MultiFidelitySearch
from bubblenet.experiment.result_writer import ResultWriter, create_summary
from bubblenet.experiment.search_runner import RunContext
from bubblenet.experiment.task import get_task
from bubblenet.storage.events import StageFinished
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.storage.summary import Summary
from bubblenet.tasks.segmentation.preparation import PreparedVolumes
from bubblenet.tasks.segmentation.preprocess import Brain
from bubblenet.tasks.segmentation.scores import score_cases, summarize_scores
from bubblenet.tasks.segmentation.segmenter import (
    SegmenterMetadata,
    UNetMember,
    segment_from_checkpoints,
)
from bubblenet.tasks.segmentation.settings import TASK_NAME, Volume
from bubblenet.train.plan import plan_stages

# Margins below the best mean validation Dice.
MAX_MEMBER_DICE_GAP = 0.03  # A weaker member would lower the ensemble's Dice.
MAX_NOISE_DICE_GAP = 0.15  # A larger gap means that training has collapsed.


def finalize_run(
    prepared: PreparedVolumes, search: MultiFidelitySearch, context: RunContext
) -> Summary:
    """Write the bundle, and return the run's summary."""
    config = prepared.config
    run_directory = context.run_directory
    results, validation_dice = search.load_intact_members()
    indices = _select_member_indices(config, results, validation_dice.mean((1, 2)))
    members = [
        _create_member(config.with_params(search.get_params(results[index].trial)), results[index])
        for index in indices
    ]
    files = {
        member.file_name: read_verified_checkpoint(
            run_directory.stages, get_checkpoint_name(member.trial, member.stage)
        )
        for member in members
    }
    ResultWriter(run_directory).clear_results(get_task(config))
    metadata = SegmenterMetadata(
        members=members,
        enhancing_labels=prepared.enhancing_labels,
        training_digests=prepared.training_digests,
    )
    write_bundle_files(run_directory.model, metadata, files)
    validation_cases = [
        {"case": Case.from_row(sample).name, "dice": dict(zip(REGIONS, dice.tolist(), strict=True))}
        for sample, dice in zip(prepared.val, validation_dice[indices[0]], strict=True)
    ]

    def segment_on_worker(brain: Brain) -> Levels:
        function = partial(segment_from_checkpoints, members, brain)
        return context.executor.call_workers(search.create_workload(), [function])[0]

    test_scores = None
    if config.open_test:
        samples = prepared.test.open(context.record_test_opening)
        test_scores = score_cases(segment_on_worker, samples, run_directory, config.report.scans)
    return create_summary(
        "run",
        TASK_NAME,
        REGIONS,
        prepared.data_summary,
        test=test_scores,
        val=summarize_scores(validation_cases, prepared.val),
        test_opened=context.count_test_openings(),
        objective=config.objective,
        ensemble=[
            {"trial": m.trial, "scale": config.format_size(m.size), "weight": 1 / len(members)}
            for m in members
        ],
        seeds={"search": config.seed, "split": config.split.seed},
        search=search.summarize_search(),
    )


def _select_member_indices(
    config: Config, results: list[StageFinished], mean_dice: NDArray[np.float64]
) -> list[int]:
    ranked_indices = (-mean_dice).argsort(kind="stable").tolist()
    best_dice = mean_dice.max()
    # A few validation cases are too noisy to reject the longest-trained checkpoint.
    first_index = max(
        (index for index in ranked_indices if mean_dice[index] >= best_dice - MAX_NOISE_DICE_GAP),
        key=lambda index: results[index].stage,
    )
    other_indices = [
        index
        for index in ranked_indices
        if config.ensemble.fixed or mean_dice[index] >= best_dice - MAX_MEMBER_DICE_GAP
    ]
    return list(dict.fromkeys([first_index, *other_indices]))[: config.max_member_count]


def _create_member(config: Config, result: StageFinished) -> UNetMember:
    return UNetMember(
        trial=result.trial,
        stage=result.stage,
        size=result.size,
        flip_tta=plan_stages(config)[result.stage].flip_tta,
        volume=config.get_section(Volume),
    )
