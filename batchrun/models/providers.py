"""From `provider/model` to an address, a key and the provider's habits."""

import functools
import os
import time
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from ..errors import Failure, UsageError, nearest
from ..job.request_headers import VARIABLE
from ..job.setting_types import web_address
from ..job.task_settings import MemberSettings, TaskSettings
from ..limits.concurrency import Hosting
from ..plugins import Registry
from ..policy.exceptions import classify_exception


def _row_failure(method: str, error: BaseException, message: str) -> Exception | None:
    """A bug in a protocol is no outage, and a retry would pay for the same reply again."""
    if method in ("__init__", "hold_to", "tool", "set_param", "token_cap", "names_format"):  # before any row
        return None
    if isinstance(error, Failure):
        return error
    was_sent = method in ("read", "usage", "feed", "body")
    return replace(classify_exception(error, time.time()), message=message, uncertain=was_sent)


PROTOCOLS = Registry(
    "batchrun.protocols",
    {
        "chat": "batchrun.models.chat:Chat",
        "messages": "batchrun.models.messages:Messages",
        "responses": "batchrun.models.responses:Responses",
    },
    "batchrun.models.wire:Wire",
    convert=_row_failure,
)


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
    # Every model there is shown a schema that is sent as the format. Elsewhere some models never see it.
    shows_schema: bool = False
    # Where the key goes, if not in `Authorization`.
    key_header: str | None = None
    # For a provider where each account has an address of its own.
    address_variable: str | None = None
    # What the names of its servers end with, by which a `base_url` is known as one of them.
    domain: str | None = None


PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "max_completion_tokens",
        "native",
        True,
        price_list="openai",
        shows_schema=True,
    ),
    "anthropic": Provider(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        "max_tokens",
        "native",
        True,
        "messages",
        "anthropic",
        shows_schema=True,
    ),
    "azure": Provider(
        "",
        "AZURE_OPENAI_API_KEY",
        "max_completion_tokens",
        "native",
        True,
        price_list="azure",
        key_header="api-key",
        address_variable="AZURE_OPENAI_ENDPOINT",
    ),
    "deepseek": Provider(
        "https://api.deepseek.com", "DEEPSEEK_API_KEY", schemas="object", price_list="deepseek"
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", price_list="openrouter", domain="openrouter.ai"
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        price_list="google",
        shows_schema=True,
        domain="googleapis.com",
    ),
    "groq": Provider("https://api.groq.com/openai/v1", "GROQ_API_KEY", price_list="groq"),
    "together": Provider("https://api.together.xyz/v1", "TOGETHER_API_KEY", price_list="together"),
    "mistral": Provider("https://api.mistral.ai/v1", "MISTRAL_API_KEY", price_list="mistral"),
    "xai": Provider("https://api.x.ai/v1", "XAI_API_KEY", price_list="x-ai"),
    "ollama": Provider("http://localhost:11434/v1", schemas="grammar"),
    "vllm": Provider("http://localhost:8000/v1", schemas="grammar"),
    "llamacpp": Provider("http://localhost:8080/v1", schemas="grammar"),
}
_SPELLINGS = {"llama.cpp": "llamacpp", "llama-cpp": "llamacpp", "llama_cpp": "llamacpp"}


@dataclass(frozen=True)
class Deployment:
    """A model, and where it is served."""

    # None for a server that is known only by its address.
    provider_name: str | None
    provider: Provider
    model: str
    base_url: str
    key_variable: str | None
    protocol: str

    @property
    def hosting(self) -> Hosting:
        # The providers that need no key are servers that people run themselves.
        if self.provider_name and not self.provider.key_variable:
            return Hosting.UNKNOWN
        hosted = (provider for provider in PROVIDERS.values() if provider.key_variable)
        if self._host in (urlsplit(provider.base_url).hostname for provider in hosted):
            return Hosting.PROVIDER
        if self.provider_name or self.base_url.startswith("https:"):
            return Hosting.POSSIBLE_PROVIDER
        return Hosting.UNKNOWN

    @functools.cached_property
    def _host(self) -> str:
        return urlsplit(self.base_url).hostname or ""

    @property
    def description(self) -> str:
        """Without the rest of the address, which may hold a secret."""
        return ", ".join(filter(None, [urlsplit(self.base_url).netloc, self.key_variable]))

    def is_served_by(self, name: str) -> bool:
        return self.provider_name == name or self._host.endswith(PROVIDERS[name].domain or " ")


def pool_members(task: TaskSettings, where: str) -> list[TaskSettings]:
    """The task as it would be written for each of its `endpoints` alone."""
    protocol = find_deployment(task, where).protocol
    return [replace(_with_address(task, member), protocol=protocol) for member in task.endpoints]


def _with_address(task: TaskSettings, member: MemberSettings) -> TaskSettings:
    own = {name.lower() for name in member.headers or ()}
    shared = {name: value for name, value in (task.headers or {}).items() if name.lower() not in own}
    return replace(
        task,
        endpoints=(),
        base_url=member.base_url,
        api_key_env=member.api_key_env,
        api_key_command=member.api_key_command,
        headers=shared | (member.headers or {}),
    )


def leading_member(task: TaskSettings) -> int:
    """The one of a pool that requests are built for. Any server takes what is built for a `base_url`."""
    own_addresses = (None, *(provider.base_url for provider in PROVIDERS.values()))
    others = (n for n, member in enumerate(task.endpoints) if member.base_url not in own_addresses)
    return next(others, 0)


def variables_read(task: TaskSettings) -> list[str]:
    """The environment variables that a model task needs."""
    if task.endpoints:
        return [name for member in pool_members(task, "task") for name in variables_read(member)]
    deployment = find_deployment(task, "task")
    address = None if task.base_url else deployment.provider.address_variable
    in_headers = VARIABLE.findall(" ".join((task.headers or {}).values()))
    return [name for name in (deployment.key_variable, address, *in_headers) if name]


def _account_address(variable: str, where: str) -> str:
    address = os.environ.get(variable, "").strip().rstrip("/")
    if not address:
        raise UsageError(
            f"{variable} is not set, and {where}.model needs it. Export the resource's address under that "
            "name, as in https://NAME.openai.azure.com."
        )
    return web_address(address, variable).removesuffix("/v1").removesuffix("/openai") + "/openai/v1"


def find_deployment(task: TaskSettings, where: str) -> Deployment:
    if task.protocol and task.protocol not in PROTOCOLS:
        raise UsageError(f"{where}.protocol cannot be {task.protocol!r}. {PROTOCOLS.hint(task.protocol)}")
    if task.endpoints:
        task = _with_address(task, task.endpoints[leading_member(task)])
    full_name = task.model or ""
    prefix, _, model = full_name.partition("/")
    name = _SPELLINGS.get(prefix.lower(), prefix.lower())
    if name in PROVIDERS and model:
        provider = PROVIDERS[name]
        if provider.address_variable:
            address = task.base_url or _account_address(provider.address_variable, where)
            provider = replace(provider, base_url=address)
        # A provider's key goes to that provider alone.
        variable = task.api_key_env or (
            None if task.base_url or task.api_key_command else provider.key_variable
        )
        if task.via == "batch" and not task.base_url and name not in ("openai", "anthropic"):
            raise UsageError(
                f"{where}.via: batch needs OpenAI's or Anthropic's batch API, and {name} has neither. "
                "Remove it."
            )
        url = task.base_url or provider.base_url
        # OpenAI's newest models take tools only through Responses.
        is_openai = url.rstrip("/") == PROVIDERS["openai"].base_url or (name == "azure" and not task.base_url)
        usual = "responses" if task.tools and is_openai else provider.protocol
        return Deployment(name, provider, model, url, variable, task.protocol or usual)
    if task.base_url:
        return Deployment(
            None, Provider(task.base_url), full_name, task.base_url, task.api_key_env, task.protocol or "chat"
        )
    raise UsageError(
        f"{where}.model is {full_name!r}; it must be provider/model, or come with {where}.base_url. "
        + nearest(prefix, PROVIDERS)
    )
