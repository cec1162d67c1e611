import subprocess
import sys

from bubblenet.config.validation import validate_config
from bubblenet.experiment.executor import SimulatedExecutor
from bubblenet.search import Float, Space, create
from bubblenet.search.schedulers.protocol import Budget
from bubblenet.search.schedulers.simulation import JobEvaluation, report_evaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

LOCAL_EXECUTOR_SCRIPT = """
import sys
from bubblenet.config.validation import validate_config
from bubblenet.experiment.executor import create_executor

config = validate_config({"cluster.ray": False, "cluster.workers": 1})
with create_executor(config, None, print) as executor:
    executor.connect(None, cpu_bound=False, uses_torch=False)
    print(*executor.map_unordered(lambda item, heartbeat: 2 * item, [1, 2]))
print(sorted({"ray", "torch"} & set(sys.modules)))
"""


def test_local_executor_maps_without_importing_ray_or_torch():
    output = subprocess.check_output([sys.executable, "-c", LOCAL_EXECUTOR_SCRIPT], text=True)
    assert output.splitlines() == ["2 4", "[]"]


def test_simulated_executor_reports_results_at_simulated_end_times():
    executor = SimulatedExecutor(validate_config({}))
    optimizer = create("random", Space(x=Float(0, 1)), budget=4, seed=0)
    budget = Budget(max_trials=4, worker_count=2)
    scheduler = SuccessiveHalvingScheduler(optimizer, [1.0], budget, executor.clock)
    end_times = []

    def on_result(job, evaluation):
        report_evaluation(scheduler, job, evaluation)
        end_times.append(executor.clock.now)

    executor.run_schedule(scheduler, on_result, lambda job: JobEvaluation(0.0, 3.0))
    assert end_times == [3, 3, 6, 6]
