"""From `provider/model` to an address, a key and the provider's habits."""

import os
from dataclasses import dataclass

from ..errors import UsageError, nearest
from ..job.settings import TaskSettings


@dataclass(frozen=True)
class Provider:
    base_url: str
    key_variable: str | None = None
    token_cap: str = "max_tokens"
    # native: the model is shown the schema. grammar: it is only held to it. object: plain JSON mode.
    schemas: str = "native"
    # Elsewhere a schema would keep the model from calling its tools.
    schemas_with_tools: bool = False
    protocol: str = "chat"
    # Its name in genai-prices.
    price_list: str | None = None


PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "max_completion_tokens",
        "native",
        True,
        price_list="openai",
    ),
    "anthropic": Provider(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        "max_tokens",
        "native",
        True,
        "messages",
        "anthropic",
    ),
    "deepseek": Provider(
        "https://api.deepseek.com", "DEEPSEEK_API_KEY", schemas="object", price_list="deepseek"
    ),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", price_list="openrouter"),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", price_list="google"
    ),
    "ollama": Provider("http://localhost:11434/v1", schemas="grammar"),
    "vllm": Provider("http://localhost:8000/v1", schemas="grammar"),
    "llamacpp": Provider("http://localhost:8080/v1", schemas="grammar"),
}
_SPELLINGS = {"llama.cpp": "llamacpp", "llama-cpp": "llamacpp", "llama_cpp": "llamacpp"}


@dataclass(frozen=True)
class Endpoint:
    # None for a server that is known only by its address.
    provider_name: str | None
    provider: Provider
    model: str
    base_url: str
    key_variable: str | None
    protocol: str

    def key(self) -> str | None:
        if not self.key_variable:
            return None
        key = os.environ.get(self.key_variable, "").strip()
        if not key:
            raise UsageError(
                f"{self.key_variable} is not set, and {self.model} needs it. "
                "Export the API key under that name."
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{self.key_variable} holds characters that no API key has. Copy the key again.")
        return key


def find_endpoint(task: TaskSettings, where: str) -> Endpoint:
    full_name = task.model or ""
    prefix, _, model = full_name.partition("/")
    name = _SPELLINGS.get(prefix.lower(), prefix.lower())
    if name in PROVIDERS and model:
        provider = PROVIDERS[name]
        # A provider's key goes to that provider alone.
        variable = task.api_key_env or (None if task.base_url else provider.key_variable)
        if task.via == "batch" and not task.base_url and name not in ("openai", "anthropic"):
            raise UsageError(
                f"{where}.via: batch needs OpenAI's or Anthropic's batch API, and {name} has neither. "
                "Remove it."
            )
        url = task.base_url or provider.base_url
        # OpenAI's newest models take tools only through Responses.
        usual = (
            "responses"
            if task.tools and url.rstrip("/") == PROVIDERS["openai"].base_url
            else provider.protocol
        )
        return Endpoint(name, provider, model, url, variable, task.protocol or usual)
    if task.base_url:
        return Endpoint(
            None, Provider(task.base_url), full_name, task.base_url, task.api_key_env, task.protocol or "chat"
        )
    raise UsageError(
        f"{where}.model is {full_name!r}; it must be provider/model, or come with {where}.base_url. "
        + nearest(prefix, PROVIDERS)
    )
