"""The steps for a function's or a command's model calls, and how it is told where to send them."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import Any

from ... import jsontext
from ...errors import Failure, UsageError
from ...job.inheritance import model_settings
from ...job.output import output_schema
from ...job.task_settings import TaskSettings
from ...models.gateway import Gateway
from ..acceptance import Acceptance
from ..steps import Place, Planner, Route, Step
from .relay import RelayTask

_NO_PROXY_FOR = "127.0.0.1"


class ModelAccess:
    def __init__(
        self, settings: TaskSettings, place: Place, planner: Planner, gateway: Gateway, *, has_budget: bool
    ) -> None:
        # `ctx.ask` is a prompt whose texts come in the place of earlier steps' outputs.
        asking = dataclasses.replace(
            model_settings(settings), prompt="{{ steps.prompt }}", system="{{ steps.system }}"
        )
        inner = place._replace(fallback_name=None, earlier=("prompt", "system"))
        self._step = planner.inner_step("turn", asking, inner)
        assert isinstance(self._step.main, Route) and self._step.prompt
        self._route, self.prompt = self._step.main, self._step.prompt
        self.model, self.endpoint, self.gateway = self.prompt.model, self._route.endpoint, gateway
        self.relay = RelayTask(self.model, idle_timeout=settings.idle_timeout, needs_price=has_budget)
        self.relay_step = self._step_with(task=self.relay, prompt=None)
        self._ask_step = functools.lru_cache(64)(self._new_ask_step)
        deployment = self.model.deployment
        # A server that is known only by its address may speak any protocol.
        is_known = bool(deployment.provider_name or settings.protocol)
        self._speaks_messages = deployment.protocol == "messages" or not is_known
        self._speaks_chat = deployment.protocol != "messages"
        self._hidden = _variables_holding(
            key for member in self.model.members for key in member.credentials.secrets
        )

    def ask_step(self, output: Any) -> Step:
        """For `ctx.ask` with this `output`. Raises Failure."""
        try:
            return self._ask_step(output if isinstance(output, type) else jsontext.dumps(output))
        except (UsageError, TypeError, ValueError) as error:
            raise Failure("Fatal", f"ctx.ask: {error}") from None

    def _new_ask_step(self, written: type | str) -> Step:
        output = jsontext.loads(written) if isinstance(written, str) else written
        task = self.prompt.with_output(None if output is None else output_schema(output, "output"))
        acceptance = Acceptance(task.settings, gives_text=True)
        return self._step_with(settings=task.settings, task=task, prompt=task, acceptance=acceptance)

    def _step_with(self, **changes: Any) -> Step:
        return dataclasses.replace(self._step, main=dataclasses.replace(self._route, **changes))

    def base_url(self, address: str) -> str:
        """Anthropic's SDK adds the /v1 itself."""
        return f"{address}/v1" if self._speaks_chat else address

    def environment(self, address: str, token: str) -> dict[str, str | None]:
        """What a command's environment gains, and with None, what it loses."""
        variables: dict[str, str | None] = dict.fromkeys(self._hidden)
        variables["BATCHRUN_MODEL"] = self.model.deployment.model
        if self._speaks_chat:
            # LiteLLM, which many agents use, knows the address by the second name.
            variables |= dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{address}/v1")
            variables["OPENAI_API_KEY"] = token
        if self._speaks_messages:
            variables |= dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], address)
            variables |= {"ANTHROPIC_API_KEY": token, "ANTHROPIC_AUTH_TOKEN": None}
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if others != "*":
            variables |= dict.fromkeys(
                ["NO_PROXY", "no_proxy"], ",".join(filter(None, [others, _NO_PROXY_FOR]))
            )
        return variables


def _variables_holding(keys: Iterable[str]) -> list[str]:
    """A key may have been exported under several names. A short one is a stand-in such as `none`."""
    real = {key for key in keys if len(key) >= 8}
    return [name for name, value in os.environ.items() if value.strip() in real]
