"""How much a target still yields, which decides its share of a timed run."""

import attrs

# In new pairs of classes: a finding, and a rise of the largest error by a whole budget.
FINDING_WORTH, RATIO_WORTH = 200, 500
# Yield is forgotten by half in this much of the target's time, or in this share of all it has had.
HALF_LIFE_SECONDS, HALF_LIFE_SHARE = 1.0, 0.1


@attrs.define
class Priority:
    score: float  # all that the target has yielded
    _gain: float = 0.0
    _window: float = 0.0
    _seconds: float = 0.0

    @property
    def rate(self) -> float:
        """The score's recent growth in a second, as a share, which is fair to a slow target."""
        return self._gain / self._window if self._window else 0.0

    def update(self, score: float, seconds: float) -> None:
        """After a turn of `seconds`."""
        self._seconds += seconds
        kept = 0.5 ** (seconds / max(HALF_LIFE_SECONDS, HALF_LIFE_SHARE * self._seconds))
        self._gain = self._gain * kept + max(score - self.score, 0) / max(score, 1)
        self._window, self.score = self._window * kept + seconds, score


def score_of(pairs: int, findings: int, ratio: float) -> float:
    return pairs + FINDING_WORTH * findings + RATIO_WORTH * min(ratio, 1)
