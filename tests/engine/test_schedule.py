import numpy as np
import pytest

from scfast.engine.schedule import Schedule, merge_calls
from scfast.models.settings import Settings


@pytest.mark.parametrize("n_cells", [1, 2, 10**3, 25_000, 10**6, 10**8])
@pytest.mark.parametrize("epochs", [None, 1])
def test_the_kl_warm_up_always_finishes(n_cells, epochs):
    schedule = Schedule.choose(n_cells, Settings(), epochs, None)
    total = schedule.total_steps
    rates = schedule.rates(np.array([0, total // 2, total - 1]))
    assert rates.kl_weight[1:].tolist() == [1, 1]
    assert (rates.learning_rate > 0).all()
    if total > 100:
        assert rates.kl_weight[0] < 0.05
        assert rates.learning_rate[2] < rates.learning_rate[1] / 100


@pytest.mark.parametrize("n_cells", [1, 2, 127, 128, 129, 1000, 70_001])
def test_each_cell_counts_once_an_epoch_in_even_minibatches(n_cells):
    schedule, rows = Schedule.choose(n_cells, Settings(), 2, 128), 3 * np.arange(n_cells)
    orders = []
    for epoch in range(2):
        calls = list(schedule.calls(epoch, rows, seed=0))
        assert len({call.rows.shape for call in calls}) == 1
        steps = [call.rows[i, : call.sizes[i]] for call in calls for i in range(call.used)]
        assert len(steps) == schedule.steps_per_epoch
        assert np.ptp([len(step) for step in steps]) <= 1
        orders.append(np.concatenate(steps))
        np.testing.assert_array_equal(np.sort(orders[-1]), rows)
    assert n_cells < 3 or (orders[0] != orders[1]).any()


@pytest.mark.parametrize("group_size", [1, 3, 50])
def test_merged_calls_have_the_same_steps_and_one_shape(group_size):
    schedule = Schedule(1000, 30, 20, Settings(), block=10, window=100)
    calls = list(schedule.annealing(1, np.arange(1000, dtype=np.int32), 0))
    assert any(call.used < len(call.sizes) for call in calls[:-1])  # they span an epoch's end
    merged = list(merge_calls(calls, group_size))

    def list_steps(calls):
        tables = (np.column_stack([*call[1:4], *call.rates])[: call.used] for call in calls)
        return np.concatenate(list(tables))

    np.testing.assert_array_equal(list_steps(merged), list_steps(calls))
    assert {call.rows.shape for call in merged} == {(group_size * schedule.steps_per_call, 30)}
