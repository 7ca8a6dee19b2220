import pytest

from tests.support.combinations import Combination, compare


@pytest.mark.parametrize("seed", [*range(16), 88])  # 88 has an average in float32 beside weights in float64
def test_weights_rows_and_incidents_are_the_unbroken_runs_or_the_resume_says_why(seed):
    combination = Combination.draw(seed)
    differences, said, _ = compare(combination)
    assert said or not differences, combination
    # Only a rollback may need more than the checkpoint holds.
    assert not said or "recovery" in combination.guards, combination
