from sdk.limits import MAX_MESSAGE_BURST, MAX_MESSAGES_PER_SECOND, MIB, PIECE_BYTES
from sdk.mqtt.rate_limit import RateLimiter


def taken(limiter, now, size=100):
    return sum(limiter.spend(size, now) for _ in range(10 * MAX_MESSAGE_BURST))


def test_after_a_burst_it_takes_the_rate_and_saves_up_no_more_than_a_burst():
    limiter = RateLimiter(now=0)
    assert [taken(limiter, now) for now in (0, 2, 1000)] == [
        MAX_MESSAGE_BURST,
        2 * MAX_MESSAGES_PER_SECOND,
        MAX_MESSAGE_BURST,
    ]


def test_a_large_message_counts_for_several():
    assert taken(RateLimiter(now=0), 0, PIECE_BYTES) == MAX_MESSAGE_BURST // 9


def test_what_was_asked_for_is_free_at_any_speed():
    limiter = RateLimiter(now=0)
    for _ in range(10 * MAX_MESSAGE_BURST):
        limiter.expect(1)
        assert limiter.spend(PIECE_BYTES, now=0)
    limiter.expect(1)
    assert not limiter.spend(100 * MIB, now=0)


def test_rests_grow_while_a_flood_lasts():
    limiter = RateLimiter(now=0)
    pauses = [limiter.pause(now) for now in (0, 2, 5, 10, 20, 40, 80, 1000)]
    assert pauses == [1, 2, 4, 8, 16, 30, 30, 1]
