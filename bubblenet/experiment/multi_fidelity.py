"""Hyperparameter search with successive halving over growing image sizes."""

from dataclasses import replace

from bubblenet.experiment.search_runner import DataT, SearchRunner
from bubblenet.experiment.search_space import build_optimizer
from bubblenet.hardware import compute_stage_resources, estimate_speedup
from bubblenet.search.schedulers import Budget
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler
from bubblenet.search.space import Params
from bubblenet.storage.events import RunStarted, StageFinished
from bubblenet.storage.stages import StageKey
from bubblenet.storage.summary import ParameterImportance, SearchSummary, StageSummary
from bubblenet.train.plan import format_stage_plans, plan_stages
from bubblenet.train.workload import Workload

LEADERBOARD_SIZE = 15
MAX_DISPLAYED_JOBS = 4


def get_rank_key(result: StageFinished) -> tuple[int, float | None, float | None]:
    """Return a key that sorts successful results by descending stage, then by loss."""
    return -result.stage, result.loss, result.tiebreak_loss


class MultiFidelitySearch(SearchRunner[SuccessiveHalvingScheduler, DataT]):
    """Trains many candidates at the first size, and promotes the best to each larger size."""

    @property
    def columns(self) -> list[str]:
        return self.config.varied_keys

    def create_workload(self) -> Workload:
        # Explicit epochs are kept, and so are those of a run with --trials, which must repeat.
        fitted_defaults = self.context.journal.get_events(RunStarted)[0].defaults
        return replace(
            super().create_workload(),
            test_image_count=len(self.prepared.test) if self.config.open_test else 0,
            may_extend_last_stage="stages.epochs" in fitted_defaults and not self.config.trials,
        )

    def get_params(self, trial: int) -> Params:
        return self.scheduler.optimizer.candidates[trial].params

    def select_members(self) -> list[StageFinished]:
        config = self.config
        if config.stages.order == "promote" or config.ensemble.fixed or not self._stored_results:
            return self._select_best_results()
        results = self._stored_results.values()
        best_trial = min(results, key=get_rank_key).trial
        trial_results = [result for result in results if result.trial == best_trial]
        return trial_results[-config.ensemble.members :]

    def describe_plan(self) -> dict[str, str]:
        return {"Stages": format_stage_plans(self.config), "Search": self.config.searcher_name}

    def describe_running_jobs(self) -> str:
        jobs = [
            f"trial {job.trial} at {self.config.format_size(self.config.stages.sizes[job.stage])}"
            for job in self.scheduler.running_jobs.values()
        ]
        return f"Training {', '.join(jobs[:MAX_DISPLAYED_JOBS])}" if jobs else ""

    def estimate_remaining_seconds(self) -> float | None:
        seconds = self.scheduler.estimate_remaining_seconds()
        return None if seconds is None else seconds + self._finalization_seconds

    def summarize_search(self) -> SearchSummary:
        """Return the `search` entry of the summary. It does not depend on the test set."""
        config = self.config
        results = self.results
        successes = [result for result in results if result.error is None]
        leaders = sorted({result.trial: result for result in successes}.values(), key=get_rank_key)
        last_stage = len(config.stages.sizes) - 1
        last_stage_count = sum(result.stage == last_stage for result in successes)
        return {
            "searcher": config.searcher_name,
            "candidates": len({result.trial for result in results}),
            "failed": len(results) - len(successes),
            "least_completed": min(result.completed_fraction for result in successes),
            "fixed_unfinished": max(len(config.ensemble.fixed) - last_stage_count, 0),
            "stages": [self._summarize_stage(stage) for stage in range(last_stage + 1)],
            "best": {"trial": leaders[0].trial, "params": self.get_params(leaders[0].trial)},
            "leaders": [self._summarize_leader(result) for result in leaders[:LEADERBOARD_SIZE]],
            "importance": self._compute_importance(),
        }

    def _summarize_stage(self, stage: int) -> StageSummary:
        size = self.config.stages.sizes[stage]
        losses = [result.loss for result in self.results if result.stage == stage]
        return {
            "size": size,
            "scale": self.config.format_size(size),
            "candidates": len(losses),
            "best_loss": min((loss for loss in losses if loss is not None), default=None),
        }

    def _summarize_leader(self, result: StageFinished) -> Params:
        params = self.get_params(result.trial)
        return {
            "trial": result.trial,
            "size": self.config.format_size(result.size),
            "loss": result.loss,
            self.config.task_settings.secondary_metric_name: result.secondary_metric,
            **{key: params.get(key) for key in self.config.varied_keys},
        }

    def _compute_importance(self) -> dict[str, ParameterImportance]:
        """Return the variance of the first stage's ranks that each parameter explains."""
        # scipy.stats is slow to import.
        from bubblenet.metrics.importance import compute_explained_variance

        losses = {r.trial: r.loss for r in self.results if r.stage == 0 and r.loss is not None}
        importance: dict[str, ParameterImportance] = {}
        for key in self.config.search.space:
            values = [self.get_params(trial).get(key) for trial in losses]
            if statistics := compute_explained_variance(values, list(losses.values())):
                importance[key] = {"share": statistics[0], "p": statistics[1]}
        return importance

    def _create_scheduler(self, budget: Budget) -> SuccessiveHalvingScheduler:
        config = self.config
        plans = plan_stages(config)
        scaling_config = self.context.executor.scaling_config
        stage_resources = compute_stage_resources(config.cluster, scaling_config, len(plans))
        stage_costs = [
            plan.training_cost / resources.world_size
            for plan, resources in zip(plans, stage_resources, strict=True)
        ]
        return SuccessiveHalvingScheduler(
            build_optimizer(config),
            stage_costs,
            budget,
            self.context.clock,
            reduction_factor=config.stages.reduction,
            order="all" if config.ensemble.fixed else config.stages.order,
            workers_per_stage=[resources.worker_count for resources in stage_resources],
            on_start=self._record_start,
        )

    def _update_scheduler(self, result: StageFinished) -> Params:
        speedup = estimate_speedup(result.extra_cpu_ratio)
        self.scheduler.finish_job(
            result.trial,
            result.loss,
            (result.elapsed_seconds - result.start_seconds) * speedup,
            tiebreak=result.tiebreak_loss or 0.0,
            completed_fraction=result.completed_fraction,
            warmup_seconds=result.warmup_seconds * speedup,
            reserved_seconds=result.reserved_seconds,
        )
        return self.get_params(result.trial)

    def _get_required_keys(self) -> set[StageKey]:
        keys = self.scheduler.get_required_checkpoints()
        keys = keys | {(result.trial, result.stage) for result in self._select_best_results()}
        if self.config.stages.order == "search_first":
            # Any promoted trial may become the winner, all of whose checkpoints are members.
            promoted_trials = {trial for trial, stage in {*self._stored_results, *keys} if stage}
            keys |= {key for key in self._stored_results if key[0] in promoted_trials}
        return keys

    def _select_best_results(self) -> list[StageFinished]:
        """Rank the checkpoints of all sizes together, because they predict the same images.

        The best checkpoint of each size is included too, for the report's table of sizes.
        """
        if self.config.ensemble.fixed:
            last_results = {
                key[0]: self._stored_results[key] for key in sorted(self._stored_results)
            }
            return list(last_results.values())
        ranked_results = sorted(
            self._stored_results.values(), key=lambda result: (result.loss, result.tiebreak_loss)
        )
        best_by_stage = {result.stage: result for result in reversed(ranked_results)}
        return [
            result
            for rank, result in enumerate(ranked_results)
            if rank < self.config.ensemble.members or best_by_stage[result.stage] is result
        ]
