"""What tokens cost, by the job's own price or the list that genai-prices ships with."""

import functools
import time
from dataclasses import dataclass
from typing import Any

from ..job.settings import PriceSettings
from .providers import Endpoint

# The share of the usual price that a batch API charges.
BATCH_RATE = 0.5


@dataclass(slots=True)
class Usage:
    # All of the prompt's tokens, those read from a cache and written to it included.
    input: int = 0
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    # US dollars; None where the price is unknown.
    cost: float | None = None

    def add(self, other: "Usage") -> None:
        self.input += other.input
        self.output += other.output
        self.cached += other.cached
        if other.cost is not None:
            self.cost = (self.cost or 0.0) + other.cost


class Pricing:
    def __init__(self, endpoint: Endpoint, own: PriceSettings | None) -> None:
        self._own, self._model, self._list = own, endpoint.model, endpoint.provider.price_list

    @property
    def is_known(self) -> bool:
        return self._price(0) is not None

    def cost(self, usage: Usage, tier: str | None = None, speed: str | None = None) -> float | None:
        """`tier` and `speed` are how the provider says it served the call, which may halve or double it."""
        if not (price := self._price(usage.input, tier, speed)):
            return None
        read = price.input if price.cached_input is None else price.cached_input
        written = price.input if price.cache_write is None else price.cache_write
        plain = max(usage.input - usage.cached - usage.cache_written, 0)
        return (
            plain * price.input
            + usage.cached * read
            + usage.cache_written * written
            + usage.output * price.output
        ) / 1e6

    def _price(
        self, input_tokens: int, tier: str | None = None, speed: str | None = None
    ) -> PriceSettings | None:
        if self._own or not self._list:
            return self._own
        size, minute = -(-input_tokens // 1000) * 1000, int(time.time() // 60)
        return _listed(self._list, self._model, size, minute, tier or "", speed or "")


@functools.lru_cache(512)
def _listed(
    provider: str, model: str, input_tokens: int, minute: int, tier: str, speed: str
) -> PriceSettings | None:
    """Prices step with the prompt's size and the time of day, and looking one up costs more than a call."""
    import genai_prices

    try:
        listed = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1),
            model,
            provider_id=provider,
            price_context={"service_tier": tier, "speed": speed},
        ).model_price
    except LookupError:
        return None

    def rate(name: str) -> float | None:
        price: Any = getattr(listed, f"{name}_mtok")
        if hasattr(price, "tiers"):
            price = [price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)][-1]
        return None if price is None else float(price)

    return PriceSettings(rate("input") or 0.0, rate("output") or 0.0, rate("cache_read"), rate("cache_write"))
