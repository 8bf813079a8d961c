"""What tokens cost, by the job's own price or the list that genai-prices ships with."""

import functools
import time
from typing import Any, NamedTuple

import msgspec

from ..job.task_settings import PriceSettings
from .providers import Deployment

# The share of the usual price that a batch API charges, where the list has no price for it.
BATCH_RATE = 0.5


class Usage(msgspec.Struct, omit_defaults=True):
    # All of the prompt's tokens, those read from a cache and written to it included.
    input: int = 0
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    # The part of `cache_written` that is kept longer, at a higher price.
    cache_written_for_an_hour: int = 0
    # Uses of the provider's own tools.
    web_searches: int = 0
    file_searches: int = 0
    # What the provider says that it has charged.
    billed: float | None = None
    # US dollars; None where the price is unknown.
    cost: float | None = None
    # As in `Service`.
    tier: str = ""
    speed: str = ""

    def add(self, other: Usage) -> None:
        self.input += other.input
        self.output += other.output
        self.cached += other.cached
        if other.cost is not None:
            self.cost = (self.cost or 0.0) + other.cost


class Service(NamedTuple):
    """How a call was served, which may halve or double its price."""

    tier: str = ""
    speed: str = ""
    is_batched: bool = False


class _Rates(NamedTuple):
    """US dollars for a million tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    cache_write_for_an_hour: float

    @classmethod
    def of(cls, price: PriceSettings, hour: float | None = None) -> _Rates:
        cached = price.input if price.cached_input is None else price.cached_input
        write = price.input if price.cache_write is None else price.cache_write
        # Twice the input is what Anthropic charges, and only Anthropic counts such writes.
        return cls(price.input, price.output, cached, write, hour or max(2 * price.input, write))

    def batched(self) -> _Rates:
        return _Rates(*(rate * BATCH_RATE for rate in self))

    def cost(self, usage: Usage) -> float:
        plain = max(usage.input - usage.cached - usage.cache_written, 0)
        for_an_hour = min(usage.cache_written_for_an_hour, usage.cache_written)
        return (
            plain * self.input
            + usage.cached * self.cached
            + (usage.cache_written - for_an_hour) * self.cache_write
            + for_an_hour * self.cache_write_for_an_hour
            + usage.output * self.output
        ) / 1e6


class _Listing(NamedTuple):
    rates: _Rates
    # US dollars for one use.
    web_search: float
    file_search: float

    def fees(self, usage: Usage) -> float:
        return usage.web_searches * self.web_search + usage.file_searches * self.file_search


_USUAL = Service()


class Pricing:
    def __init__(self, deployment: Deployment, own: PriceSettings | None) -> None:
        self._own = _Rates.of(own) if own else None
        self._model, self._list = deployment.model, deployment.provider.price_list
        self.has_prices = bool(own or self._list)

    @property
    def is_known(self) -> bool:
        return self.cost(Usage()) is not None

    def cost(self, usage: Usage, service: Service = _USUAL) -> float | None:
        """The job's own price comes first, then what the provider has billed, then the list."""
        if self._own:
            cost = (self._own.batched() if service.is_batched else self._own).cost(usage)
            if (usage.web_searches or usage.file_searches) and (listing := self._listing(usage, service)):
                cost += listing.fees(usage)
            return cost
        if usage.billed is not None:
            return usage.billed
        listing = self._listing(usage, service)
        return listing.rates.cost(usage) + listing.fees(usage) if listing else None

    def _listing(self, usage: Usage, service: Service) -> _Listing | None:
        if not self._list:
            return None
        size, minute = -(-usage.input // 1000) * 1000, int(time.time() // 60)
        return _listed(self._list, self._model, size, minute, service)


@functools.lru_cache(512)
def _listed(provider: str, model: str, input_tokens: int, minute: int, service: Service) -> _Listing | None:
    """Prices step with the prompt's size and the time of day, and looking one up costs more than a call."""
    import genai_prices

    context = {"service_tier": service.tier, "speed": service.speed}
    if service.is_batched:
        context["processing"] = "batch"
    try:
        listed = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1), model, provider_id=provider, price_context=context
        ).model_price
    except LookupError:
        return None

    def rate(name: str) -> float | None:
        price: Any = getattr(listed, name, None)
        if hasattr(price, "tiers"):
            price = [price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)][-1]
        return None if price is None else float(price)

    price = PriceSettings(
        rate("input_mtok") or 0.0,
        rate("output_mtok") or 0.0,
        rate("cache_read_mtok"),
        rate("cache_write_mtok"),
    )
    rates = _Rates.of(price, rate("cache_write_1h_mtok"))
    if service.is_batched:
        live = _listed(provider, model, input_tokens, minute, service._replace(is_batched=False))
        if live and live.rates == rates:
            rates = rates.batched()
    web, files = rate("web_searches_kcount") or 0.0, rate("storage_searches_kcount") or 0.0
    return _Listing(rates, web / 1000, files / 1000)
