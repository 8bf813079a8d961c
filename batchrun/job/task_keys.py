"""A task's keys, in the groups that are inherited together, and those of a step and a fallback."""

from .task_settings import TASK_KEYS

KINDS = ("prompt", "embed", "python", "command", "steps")
KEY_SOURCES = ("api_key_env", "api_key_command")
ADDRESS = ("base_url", "endpoints", *KEY_SOURCES, "headers", "protocol")
ENDPOINT = ("model", *ADDRESS, "params", "price", "stream", "idle_timeout")
BOUNDS = ("max_steps", "max_tool_errors", "max_tool_result")
QUESTION = ("prompt", "messages")
CONVERSATION = (*QUESTION, "system", "attachments", "tools", "reflect", *BOUNDS)
CHECKS = ("output", "check", "empty")
CODE = ("timeout", "idempotent", "confirm")
POLICY = ("retry", "errors", "fallback")
STEP_KEYS = (
    "name",
    "optional",
    "for_each",
    "cost",
    "python",
    "command",
    "embed",
    *ENDPOINT,
    *CONVERSATION,
    *CHECKS,
    *CODE,
    *POLICY,
    "approve",
)
FALLBACK_KEYS = ("name", "cost", "python", "command", "cached", "value", *ENDPOINT, *CONVERSATION, *CODE)
RESERVED_KEYS = {*TASK_KEYS, *STEP_KEYS, *FALLBACK_KEYS}
TOOL_FALLBACK_KEYS = ("name", "python", "cached", "value", *CODE)
