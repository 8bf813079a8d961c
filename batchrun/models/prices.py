"""What tokens cost, from the prices that genai-prices ships with."""

from .providers import Endpoint

_PRICE_LISTS = {"openai": "openai", "deepseek": "deepseek", "openrouter": "openrouter", "gemini": "google"}


def cost_usd(endpoint: Endpoint, input_tokens: int, output_tokens: int) -> float | None:
    """Of one call; None where the price is unknown."""
    from genai_prices import Usage, calc_price

    if endpoint.provider_name not in _PRICE_LISTS:
        return None
    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    try:
        return float(
            calc_price(usage, endpoint.model, provider_id=_PRICE_LISTS[endpoint.provider_name]).total_price
        )
    except LookupError:
        return None
