from sdk.base.backoff import Backoff


def test_the_pause_doubles_up_to_its_limit_until_it_is_reset():
    backoff = Backoff(0.5, 3)
    assert backoff.is_over(0)
    assert [backoff.begin(10) for _ in range(5)] == [0.5, 1, 2, 3, 3]
    assert [backoff.is_over(now) for now in (12.9, 13)] == [False, True]
    assert [backoff.begin(20, reset=True), backoff.begin(21)] == [0.5, 1]
