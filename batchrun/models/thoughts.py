"""Reasoning that a server has left in a reply's text, where it is no part of the answer."""

import re
from collections.abc import Callable

# What each family of models writes before and after its reasoning.
_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")},
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_OPENING_OF = {closing: opening for opening, closing in _TAGS.items()}
_OPENING = re.compile("|".join(map(re.escape, _TAGS)))
_CLOSING = re.compile("|".join(map(re.escape, _OPENING_OF)))
# Some of them mark the answer too.
_ANSWER_TAGS = {
    "<answer>": "</answer>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
}


def without_thoughts(text: str, is_wanted: Callable[[str], bool]) -> str:
    """`is_wanted` says whether the job has asked for a tag, which then belongs to the answer."""
    answer = whole = text.strip()
    # Most replies have no tag at all, and this is on the path of every call.
    if not ("<" in whole or "THINK]" in whole or "◁" in whole):
        return whole
    while (opening := _OPENING.match(answer)) and (opening[0] == "<think>" or not is_wanted(opening[0])):
        answer = answer.partition(_TAGS[opening[0]])[2].lstrip()
    if answer == whole:
        answer = _after_unopened_thoughts(whole, is_wanted)
    if answer == whole:
        return whole
    for before, after in _ANSWER_TAGS.items():
        if answer.startswith(before) and answer.endswith(after) and not is_wanted(before):
            return answer.removeprefix(before).removesuffix(after).strip()
    return answer.removesuffix("<|return|>").removesuffix("<|end|>").rstrip()


def _after_unopened_thoughts(text: str, is_wanted: Callable[[str], bool]) -> str:
    """Many chat templates put the opening tag at the end of the prompt, so the reply has only the other."""
    for closing in _CLOSING.finditer(text):
        before, after, opening = text[: closing.start()], text[closing.end() :], _OPENING_OF[closing[0]]
        if opening in before or is_wanted(opening) or is_wanted(closing[0]):
            break
        if not _is_mentioned(before.rpartition("\n")[2], after.partition("\n")[0]):
            return after.lstrip()
    return text


def _is_mentioned(before: str, after: str) -> bool:
    """Whether a tag with this on its line is being talked about: it is quoted, or a word in a sentence."""
    before, after = before.replace('\\"', ""), after.replace('\\"', "")
    if any(before.count(quote) % 2 and after.count(quote) % 2 for quote in '"`'):
        return True
    return bool(re.fullmatch(r"\w ", before[-2:]) and re.match(r"[.,;:]| [a-z]+[ .,]", after))
