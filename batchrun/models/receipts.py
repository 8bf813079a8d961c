"""What a stored reply took to get, so that a replay can say what a fresh call would cost."""

import copy

import msgspec

from .. import jsontext
from .prices import Pricing, Service, Usage


class Receipt(msgspec.Struct, omit_defaults=True):
    # Of the accepted answer, and of those that were rejected before it.
    usages: list[Usage] = []
    # None for a reply from a batch API, which says nothing of how long a live call takes.
    seconds: float | None = None

    def add(self, usage: Usage | None, seconds: float | None) -> None:
        if usage:
            self.usages.append(copy.copy(usage))
        if seconds is not None:
            self.seconds = round((self.seconds or 0.0) + seconds, 4)

    def as_json(self) -> str:
        return jsontext.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | None) -> Receipt:
        try:
            return msgspec.json.decode(text or "{}", type=cls, strict=False)
        except msgspec.ValidationError:  # A plug-in may have counted its tokens in some other type.
            return cls()

    def live_usage(self, pricing: Pricing) -> Usage | None:
        """At today's price for a live call. None if the tokens were not recorded."""
        if not self.usages:
            return None
        total = Usage()
        for usage in self.usages:
            cost = pricing.cost(usage, Service(usage.tier, usage.speed))
            total.add(usage if cost is None else msgspec.structs.replace(usage, cost=cost))
        return total
