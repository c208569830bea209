"""Decides how many pieces to keep in flight, and how long to wait for one."""

from __future__ import annotations

from sdk.limits import PIECES_IN_FLIGHT

_MIN_TIMEOUT, _MAX_TIMEOUT = 15.0, 120.0
_LEAST_WINDOW = 2
# Below this, scheduling and not the link decides when a piece arrives.
_LEAST_ROUND_TRIP = 0.05


class Pace:
    """Keeps a round trip's worth under way, and one piece more.

    More would only queue up: it delays keepalives and reports, and is lost when the link is cut.
    """

    def __init__(self) -> None:
        self.window = _LEAST_WINDOW
        self.timeout = _MIN_TIMEOUT
        self._round_trip = float("inf")
        self._gap = 0.0
        self._asked_at: dict[int, float] = {}

    def restart(self) -> None:
        """Forget the round trip time, because the file or the link has changed."""
        self._round_trip = float("inf")
        self._asked_at.clear()

    def asked(self, pieces: range, now: float) -> None:
        self._asked_at.update(dict.fromkeys(pieces, now))

    def arrived(self, piece: int, gap: float, now: float) -> None:
        """Record a piece's arrival, `gap` seconds after the previous piece."""
        self._round_trip = min(self._round_trip, now - self._asked_at.pop(piece))
        self._gap += (gap - self._gap) / 4 if self._gap else gap
        fitting = max(self._round_trip, _LEAST_ROUND_TRIP) / max(self._gap, 1e-6) + 1
        self.window = max(_LEAST_WINDOW, min(round(fitting), self.window + 1, PIECES_IN_FLIGHT))
        self.timeout = min(max(4 * gap, _MIN_TIMEOUT), _MAX_TIMEOUT)

    def gave_up(self) -> None:
        """The link may only be very slow, so wait longer next time."""
        self.timeout = min(2 * self.timeout, _MAX_TIMEOUT)
