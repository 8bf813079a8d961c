"""From what a model writes to what is stored: reasoning, endings, and JSON that is nearly right."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest
from model_server import completion
from project import QUICK, read_json_lines, rows
from protocols import PROTOCOLS, Say

import batchrun

pytestmark = pytest.mark.usefixtures("project")
TEAM = {"team": ["bug", "billing"]}


def outcomes(server, replies, **task):
    """Each reply's output or error type. There is one attempt, so nothing is asked again."""
    server.reply = lambda call: replies[int(call.prompt.split()[1])]
    job = {"task": server.task(**task), "retry": {"attempts": 1}, "stop": {"failure_rate": 1}}
    results = read_json_lines(batchrun.run(job, rows(len(replies))).files["results"])
    assert len(server.calls) == len(replies)
    return [
        result["error"]["type"] if result["status"] == "failed" else result["output"] for result in results
    ]


def check(server, cases, **task):
    assert dict(zip(cases, outcomes(server, list(cases), **task), strict=True)) == cases


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_only_the_answer_is_kept_of_a_reply_with_reasoning(server, protocol):
    reasoned = [
        "Hm, maybe no.\n</think>\n\nyes",
        'It says "maybe.</think>yes',
        "maybe no </think> yes",
        "<thinking>no</thinking>yes",
        "<think>no</think>\n<think>well</think>yes",
        "[THINK]no[/THINK]yes",
        "◁think▷no◁/think▷yes",
        "no</seed:think>yes",
        "<think>no</think><answer>yes</answer>",
        "<|begin_of_thought|>no<|end_of_thought|><|begin_of_solution|>yes<|end_of_solution|>",
        "<|channel|>analysis<|message|>no<|end|><|start|>assistant<|channel|>final<|message|>yes<|return|>",
    ]
    mentions = ["It ends with `</think>`.", "Put </think> after it.", "Wrap it in <think> and\n</think>"]
    unanswered = {"<thought>no": "Empty", "no</think>": "Empty"}
    check(server, dict.fromkeys(reasoned, "yes") | {m: m for m in mentions} | unanswered, protocol=protocol)


def test_tags_that_the_prompt_asks_for_stay(server):
    reply = "<reasoning>it is polite</reasoning> 5"
    check(server, {reply: reply}, system="Explain in <reasoning> tags, then give a score.")


def test_only_a_known_good_ending_succeeds(server):
    endings = {
        "STOP": "half",
        "eos": "half",
        "content_filter: RECITATION": "Refused",
        "SAFETY": "Refused",
        "MAX_TOKENS": "Truncated",
    }
    routed = completion("half")
    routed["choices"][0]["native_finish_reason"] = "MAX_TOKENS"
    replies = [*(completion("half", ending) for ending in endings), routed]
    assert outcomes(server, replies) == [*endings.values(), "Truncated"]


def test_an_unknown_ending_is_tried_again(server):
    server.reply = lambda call: completion("half", "something_new") if call.repeat == 1 else "whole"
    batch = batchrun.run({"task": server.task(), "retry": QUICK}, rows(1))
    assert (read_json_lines(batch.files["results"])[0]["output"], len(server.calls)) == ("whole", 2)


def test_json_is_accepted_where_it_has_one_reading(server):
    bug = {"team": "bug"}
    cases = {
        '{"team": "billing"} or not\n</think>\n{"team": "bug"}': bug,
        '```json\n{"team": "billing"}\n```\n</think>{"team": "bug"}': bug,
        'See [1] and {this}. It is {"team": "bug"}, I think.': bug,
        'The form is {"team": "..."}, so:\n{"team": "bug"}': bug,
        '{"team": "bug"}\nSo: {"team": "BUG"}': bug,
        '{"team": " Bug", "why": "it crashes"}': bug,
        '{"team": "bug"} or {"team": "billing"}': "Invalid",
        '{"team": "bug"}, no, {"team": "sales"}': "Invalid",
        '{"team": "bug"}, no, {"team": "bill': "Invalid",
        '{"wrong": {"team": "bug"}, "right": ': "Invalid",
        '{"team": "bugs"}': "Invalid",
        "bug": "Invalid",
    }
    check(server, cases, output=TEAM)


def test_fences_and_tags_inside_strings_are_text(server):
    values = [{"text": text} for text in ("```py\nx = {1}\n```", "a </think> b", 'say "}" ```')]
    check(server, {f"Here:\n```json\n{json.dumps(v)}\n```": v for v in values}, output={"text": "string"})


@pytest.mark.parametrize(
    ("output", "cases"),
    [
        (["yes", "no"], {"Yes": "yes", '"NO"': "no", "```\nyes\n```": "yes", "maybe": "Invalid"}),
        (["us", "US"], {"US": "US", "Us": "Invalid"}),
        (["integer"], {"They are: [1, 2]": [1, 2], "I cannot say, see [1].": "Invalid"}),
        ("integer", {"```json\n4\n```": 4, "```4```": 4, "4 or 5": "Invalid"}),
        ([{"a": ["x", "y"]}], {'Sure [{"a": "X", "b": 1}]': [{"a": "x"}]}),
        ({"properties": {"a": {}}, "additionalProperties": False}, {'{"a": 1, "b": 2}': "Invalid"}),
    ],
)
def test_other_shapes_of_output(server, output, cases):
    check(server, cases, output=output)


def test_a_single_backslash_is_never_stored_as_a_control_character(server):
    kept = [r"\frac{a}{2}", r"2 \times \beta", r"\alpha \neq \theta", r"\(\text{m}\right)", r"\underline{x}"]
    doubtful = [r"$\nu$", r"$E=h\nu$", r"x \to y", r"C:\temp", r"\frac{1}{2}\nu"]
    doubtful += [r"C:\new\table", r"use \text here"]
    right = [
        "Styles:\nmid-century",
        "one\ntwo\tthree\r\n",
        "\\frac{a}{2}\nso",
        "name\ttext",
        "Q:\nthe é",
        "end\n\fPage 2",
    ]
    cases = {f'{{"text": "{text}"}}': {"text": text} for text in kept}
    cases |= {f'{{"text": "{text}"}}': "Invalid" for text in doubtful}
    check(server, cases | {json.dumps({"text": t}): {"text": t} for t in right}, output={"text": "string"})


def test_a_commands_json_is_taken_at_its_word():
    def outcome(printed):
        job = {"task": {"command": ["printf", "%s", printed], "output": {"a": "string"}}, "retry": QUICK}
        return read_json_lines(
            batchrun.run(job, [{"case": printed}], name=str(len(printed))).files["results"]
        )[0]

    assert outcome(r'{"a": "\frac"}')["output"] == {"a": "\frac"}
    assert outcome('{"a": "x", "b": 1}')["status"] == "failed"


@pytest.mark.parametrize("params", [{"n": 5}, {"logprobs": True}, {"top_logprobs": 3}])
def test_what_would_be_paid_for_and_thrown_away_is_refused(server, params):
    with pytest.raises(batchrun.UsageError, match=f"task.params.{next(iter(params))}"):
        outcomes(server, ["ok"], params=params)
    assert outcomes(server, ["ok"], params={"n": 1, "logprobs": False}) == ["ok"]


def test_content_that_is_streamed_as_lists_is_read(server):
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]
    pieces = ["", thought, thought, [{"type": "text", "text": "ye"}], "s"]
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    server.reply = lambda call: call.stream([*events, {"choices": [{"finish_reason": "stop"}]}])
    batch = batchrun.run({"task": server.task(stream=True)}, rows(1))
    assert (read_json_lines(batch.files["results"])[0]["output"], len(server.calls)) == ("yes", 1)


@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_silence_while_the_model_reasons_is_bounded_by_the_timeout_alone(server, protocol):
    async def reply(call):
        await call.stream(call.events(Say("ok", thought="hm"))[:2])
        await asyncio.Future()

    server.reply = reply
    task = server.task(protocol=protocol, stream=True, idle_timeout=0.3, timeout=0.6)
    batch = batchrun.run({"task": task, "retry": {"attempts": 1}}, rows(1))
    error = read_json_lines(batch.files["results"])[0]["error"]
    assert error["type"] == "Timeout" and "no progress" not in error["message"]


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="name")


class Ticket(pydantic.BaseModel):
    team: Literal["bug", "billing"]
    customer: Customer | None = None

    @pydantic.model_validator(mode="after")
    def billing_needs_a_customer(self):
        if self.team == "billing" and not self.customer:
            raise ValueError("name the customer")
        return self


def test_a_pydantic_class_is_the_schema_and_the_judge(server):
    cases = {
        '{"team": "Bug", "why": "x"}': {"team": "bug", "customer": None},
        '{"team": "billing", "customer": {"name": "Al"}}': {"team": "billing", "customer": {"name": "Al"}},
        '{"team": "billing"}': "Invalid",
    }
    check(server, cases, output=Ticket)
    assert list(server.calls[0].format["json_schema"]["schema"]["properties"]) == ["team", "customer"]


def test_a_function_may_return_the_class():
    def task(row):
        return Ticket(team="bug", customer=Customer(name="Al"))

    batch = batchrun.run(task, rows(1), task={"output": Ticket})
    assert read_json_lines(batch.files["results"])[0]["output"] == {"team": "bug", "customer": {"name": "Al"}}
    with pytest.raises(batchrun.UsageError, match="pydantic"):
        batchrun.run(task, rows(1), task={"output": int})


def test_a_changed_validator_is_a_changed_task(server):
    def run(change):
        class Word(pydantic.BaseModel):
            word: str

            @pydantic.field_validator("word")
            @classmethod
            def tidy(cls, word):
                return getattr(word, change)()

        return batchrun.run({"task": server.task(output=Word), "name": "words"}, rows(1))

    server.script('{"word": "Hi"}')
    run("lower")
    assert run("lower").counts["succeeded"] == len(server.calls) == 1
    with pytest.raises(batchrun.UsageError, match=r"task\.output"):
        run("upper")
