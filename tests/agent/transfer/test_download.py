import hashlib
import os
import random

import pytest

from agent.transfer.pace import Pace
from sdk.bundle.blob import Blob
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.transfer.download import Download

DATA = os.urandom(20 * PIECE_BYTES + 5)
PIECES = [DATA[start : start + PIECE_BYTES] for start in range(0, len(DATA), PIECE_BYTES)]


def download():
    return Download(Blob.of_bytes(DATA), b"".join(hashlib.sha256(p).digest() for p in PIECES))


@pytest.mark.parametrize("seed", range(10))
def test_loss_repeats_and_disorder_still_give_the_file_once(seed):
    dice, state, written = random.Random(seed), download(), b""
    while not state.complete:
        wanted = state.next_request(8)
        if wanted is None:
            state.ask_again()
            continue
        assert wanted.stop - state.done <= 8
        for number in dice.choices(wanted, k=len(wanted)):
            written += b"".join(state.accept(number, PIECES[number]))
    assert written == DATA


def test_a_forged_piece_is_refused_and_the_true_one_still_counts():
    state = download()
    state.next_request(8)
    with pytest.raises(TrustError):
        state.accept(0, bytes(PIECE_BYTES))
    assert state.accept(0, PIECES[0]) == [PIECES[0]]


def test_resuming_stops_at_what_a_power_cut_spoiled():
    state = download()
    assert [state.resume(piece) for piece in (*PIECES[:2], bytes(PIECE_BYTES))] == [1, 1, 0]
    assert state.next_request(8) == range(2, 10)


@pytest.mark.parametrize(
    ("round_trip", "gap", "window"), [(0.001, 0.001, 8), (0.4, 0.2, 3), (5, 5, 2), (1, 0.01, 8)]
)
def test_a_round_trip_of_pieces_are_in_flight(round_trip, gap, window):
    pace = Pace()
    for piece in range(20):
        pace.asked(range(piece, piece + 1), now=piece)
        pace.arrived(piece, gap, now=piece + round_trip)
    assert pace.window == window
    assert pace.timeout >= 4 * gap
