"""A few of the random jobs that `benchmarks/promises.py` runs by the hundred."""

import pytest

from support.trials import JOBS, LARGE_JOBS, try_budgets, try_serving, try_stops


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow_but("predict")
def test_every_budget_holds_and_gives_the_same_result(zoo, tmp_path, job):
    try_budgets(job, 10, zoo, tmp_path)  # for `predict`, a quick one


@pytest.mark.slow
@pytest.mark.parametrize("shape", LARGE_JOBS)
def test_every_budget_holds_on_an_input_of_a_large_shape(zoo, tmp_path, shape):
    try_budgets(shape, 0, zoo, tmp_path)


@pytest.mark.slow
def test_a_server_holds_every_budget_and_answers_as_predict_does(zoo, tmp_path):
    try_serving(0, zoo, tmp_path)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow_but("prepare")
def test_a_job_stopped_at_any_moment_loses_nothing(zoo, tmp_path, job):
    try_stops(job, 0, zoo, tmp_path)
