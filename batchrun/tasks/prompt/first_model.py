"""A cascade's cheaper model, and what a run has found out about it."""

from collections.abc import Iterator

from ...errors import Failure, UsageError
from ...job.task_settings import TaskSettings
from ...models.prices import Usage
from ...models.providers import PROTOCOLS, find_deployment
from ...policy.stop import Stop, StopReason
from ...text import plural
from ..steps import Route, Step

# Until a reply has had logprobs, only this many rows are asked at once, and this many without stop the run.
TRIAL_ROWS = 8
# If this many rows come before any guess, the model is asked no more.
MOST_USELESS_ROWS = 100
_INSTEAD = "Name a model that gives logprobs, or use `first: local`."


def refuse_protocol_without_logprobs(settings: TaskSettings, where: str) -> None:
    protocol = find_deployment(settings, where).protocol
    if not PROTOCOLS.load(protocol).logprob_fields:
        raise UsageError(
            f"{where} ({settings.model}) has no logprobs, as the protocol {protocol!r} has none. {_INSTEAD}"
        )


class FirstModel:
    def __init__(self, route: Route, *, job_has_prices: bool) -> None:
        assert route.prompt
        self.step = Step("task", route, [], route.acceptance, None)
        self.endpoint = route.endpoint
        self.name = f"{route.place.where} ({route.settings.model})"
        for member in route.prompt.model.members:
            member.wire.body |= member.wire.logprob_fields
        self._where, self._job_has_prices, self._lacks_price = route.place.where, job_has_prices, False
        # A call of this run has come back with logprobs.
        self.has_logprobs = False
        # A row has had a guess, perhaps a stored one.
        self.has_guessed = False
        # Why rows have had no guess before then: those that may lack logprobs, and the rest.
        self._without_logprobs: list[str] = []
        self._useless: list[str] = []

    def note_usage(self, usage: Usage | None) -> None:
        if self._job_has_prices and usage and usage.cost is None:
            self._lacks_price = True

    def note_no_logprobs(self, evidence: str) -> None:
        if not self.has_logprobs:
            self._without_logprobs.append(evidence)

    def note_no_answer(self, failure: Failure) -> None:
        if not self.has_guessed:
            self._useless.append(str(failure))

    @property
    def is_useless(self) -> bool:
        return not self.has_guessed and len(self._useless) >= MOST_USELESS_ROWS

    @property
    def trial_rows_left(self) -> int:
        return TRIAL_ROWS - len(self._without_logprobs)

    def stop_for_no_logprobs(self) -> Stop | None:
        """For when no more rows are to be tried."""
        if self.has_logprobs or not self._without_logprobs:
            return None
        return self.stop(self._without_logprobs[-1])

    def stop(self, evidence: str) -> Stop:
        return Stop(StopReason.FATAL, f"{self.name} gives no logprobs: {evidence}\n{_INSTEAD}")

    def notes(self) -> Iterator[str]:
        if self._useless and not self.has_guessed:
            rows = plural(len(self._useless), "row")
            yield (
                f"{self.name} was asked about {rows} and gave no usable answer. Fix that, or use "
                f"`first: local`. The last error was {self._useless[-1]}"
            )
        if self._lacks_price:
            yield (
                f"{self.name} has no known price, so the cost and the saving leave its calls out. "
                f"Give it {self._where}.price."
            )
