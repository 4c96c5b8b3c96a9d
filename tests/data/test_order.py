import pytest

from maxqwen.data.order import PromptOrder


@pytest.mark.parametrize("count", [1, 2, 7, 256, 257, 7473])
def test_every_epoch_meets_every_problem_once(count):
    order = PromptOrder(count, seed=3)
    for epoch in (0, 1, 10**6):
        assert sorted(order.take(epoch * count, count)) == list(range(count))


def test_position_is_all_that_a_resume_needs():
    unbroken = PromptOrder(10, seed=0).take(0, 35)
    assert PromptOrder(10, seed=0).take(8, 27) == unbroken[8:]


def test_no_epoch_of_any_seed_repeats_another():
    orders = {tuple(PromptOrder(50, seed).take(50 * epoch, 50)) for seed in (0, 1, 2, 2**40) for epoch in range(3)}
    assert len(orders) == 12
