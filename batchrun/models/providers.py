"""From `provider/model` to an address, a key and the provider's habits."""

import os
from dataclasses import dataclass, field

from ..errors import UsageError, nearest
from ..job.settings import TaskSettings


@dataclass(frozen=True)
class Provider:
    base_url: str
    key_variable: str | None = None
    token_cap: str = "max_tokens"
    # native: the model is shown the schema. grammar: it is only held to it. object: plain JSON mode.
    schemas: str = "native"


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY", "max_completion_tokens"),
    "deepseek": Provider("https://api.deepseek.com", "DEEPSEEK_API_KEY", schemas="object"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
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
    key_variable: str | None = field(default=None)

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
        return Endpoint(name, provider, model, task.base_url or provider.base_url, variable)
    if task.base_url:
        return Endpoint(None, Provider(task.base_url), full_name, task.base_url, task.api_key_env)
    raise UsageError(
        f"{where}.model is {full_name!r}; it must be provider/model, or come with {where}.base_url. "
        + nearest(prefix, PROVIDERS)
    )
