import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamacy.engine.plan import Backlog, Budget, Pace, plan_step
from llamacy.engine.step_costs import MAX_ROWS, StepCosts

BACKLOGS = st.integers(1, 40).flatmap(lambda n: st.builds(Backlog, st.just(n), st.integers(1, n)))


@settings(max_examples=500)
@given(
    st.lists(BACKLOGS, min_size=1, max_size=8),
    st.builds(Budget, st.integers(1, 60), st.integers(1, 60), st.integers(1, 20)),
)
def test_a_plan_keeps_to_its_budget_and_gets_somewhere(backlogs, budget):
    pairs = list(zip(backlogs, plan_step(backlogs, budget), strict=True))
    assert 0 < sum(part.n_tokens for _, part in pairs) <= budget.n_tokens
    assert sum(part.n_wanted for _, part in pairs) <= budget.n_rows
    assert (
        sum(part.n_tokens for whole, part in pairs if whole.n_tokens > 1) <= budget.n_prompt_tokens
    )
    for whole, part in pairs:
        assert 0 <= part.n_tokens <= whole.n_tokens
        assert part.n_wanted == max(0, whole.n_wanted - (whole.n_tokens - part.n_tokens))


def test_replies_go_first_and_a_short_prompt_passes_a_long_one():
    backlogs = [Backlog(4000, 1), Backlog(3000, 1), Backlog(1, 1), Backlog(10, 1)]
    assert plan_step(backlogs, Budget(512, 40, 128)) == [(20, 0), (10, 0), (1, 1), (10, 1)]
    assert plan_step(backlogs, Budget(512, 0, 128)) == [(0, 0), (0, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize(("gap", "first_cost"), [(0.005, 0.0003), (0.2, 0.02), (0.05, 0.0001)])
def test_pieces_follow_the_clock_as_a_prompt_gets_dearer(gap, first_cost):
    """The times are made up: a token at depth 4,000 costs four times what the first does."""
    pace, depth, times = Pace(), 0, []
    while depth < 4000:
        count = pace.n_prompt_tokens
        times.append(gap + count * first_cost * (1 + 3 * depth / 4000))
        pace.record(count, times[-1])
        depth += count
    assert 2 * gap < max(times) < 5 * gap
    assert times.count(gap) <= 1 + len(times) / 10


def test_the_costs_of_steps_are_learnt_through_drift_and_noise():
    random, costs = np.random.RandomState(0), StepCosts()
    true = {rows: max(1, 0.3 * rows) for rows in range(1, MAX_ROWS + 1)}
    for step in range(1500):
        few, many = sorted(random.choice(list(true), 2, replace=False))
        seconds = (1 + step / 300) * random.lognormal(0, 0.05, 2)
        costs.compare(few, true[few] * seconds[0], many, true[many] * seconds[1])
    assert costs.of[1:] == pytest.approx(list(true.values()), rel=0.15)
