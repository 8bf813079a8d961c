"""What a person can do about each type of error."""

_AGAIN = "It may pass: run `batchrun retry`."
_SUGGESTIONS = {
    "Timeout": "Run `batchrun retry`; if it times out again, raise task.timeout.",
    "Connection": "Check that the server is up, then run `batchrun retry`.",
    "Server": _AGAIN,
    "Transient": _AGAIN,
    "RateLimit": "Run `batchrun retry` later, or set limits.rpm.",
    "Empty": (
        "Fix the row or the task, which gave no answer. If none is needed, annotate it `-> None` or set "
        "task.empty."
    ),
    "Invalid": "Fix the task, its `output` or its `check`, then run `batchrun retry`.",
    "Truncated": "Raise max_tokens (task.params, or your agent) or ask for less, then run `batchrun retry`.",
    "TooLong": (
        'Split the text with a step that has `for_each: "text|chunks(8000)"` (docs/long-documents.md), '
        "or add a fallback model with a larger context."
    ),
    "Limit": (
        "`batchrun show KEY` has the conversation. Raise the bound or fix the task, then run `batchrun "
        "retry`."
    ),
    "Refused": "Reword the prompt or the row, or add a fallback model.",
    "BadRequest": "The server rejects this row as it is. Fix the row or the task.",
    "Permanent": "Fix the row in the input and run again, or run `batchrun resolve KEY --skip`.",
    "BadRow": "Fix the row in the input and run again; only changed rows will run.",
    "CommandFailed": "Fix the row or the command, then run `batchrun retry`.",
    "InDoubt": (
        "Check whether it happened. If not: `batchrun retry --key KEY`. If so: `batchrun resolve KEY "
        "--done`, and then that same `retry` if the row has more steps."
    ),
    "Repeat": (
        "It has acted before. To leave it at that: `batchrun resolve KEY --done`. To act again: "
        "`batchrun retry --key KEY`. To decide for all such rows, set task.on_change."
    ),
    "NeedsApproval": (
        "To let it go ahead: `batchrun approve KEY`. To refuse: `batchrun deny KEY --reason TEXT`. "
        "The next `run` or `resume` goes on from there."
    ),
    "Crash": "This row kills the process that runs it. Fix the row or the task, then run `batchrun retry`.",
    "Auth": "Check the API key and what it may use.",
    "Quota": "Add credit or raise the account's limit. To wait, add the rule {when: Quota, then: pause}.",
    "ModelNotFound": "Check task.model and task.base_url.",
    "Fatal": "Fix the cause.",
}


def suggestion(error_type: str) -> str:
    return _SUGGESTIONS.get(
        error_type, "`batchrun show KEY` has the traceback. Fix the task, then run `batchrun retry`."
    )
