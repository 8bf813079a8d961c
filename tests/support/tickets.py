"""Made-up support tickets whose topic can be learnt from their words, and a model that knows it."""

import json
import random

WORDS = {
    "billing": ["invoice", "refund", "charge", "card", "payment", "receipt", "fee", "price"],
    "delivery": ["parcel", "courier", "late", "tracking", "address", "box", "driver", "depot"],
    "account": ["password", "login", "email", "profile", "locked", "username", "reset", "code"],
}
FILLER = ["please", "my", "the", "help", "today", "why", "again", "is", "was", "hello", "thanks", "still"]
OUTPUT = {"topic": list(WORDS), "urgent": "boolean"}


def tickets(count, start=0, *, unclear=0.1):
    """Sorted by topic. The `unclear` share have no word of their topic."""
    chance, made = random.Random(start), []
    for number in range(start, start + count):
        topic, urgent = chance.choice(list(WORDS)), chance.random() < 0.3
        words = chance.sample(FILLER, 3) + chance.sample(WORDS[topic], 0 if chance.random() < unclear else 3)
        text = " ".join([*words, "urgent" if urgent else "whenever", f"#{number}"])
        made.append({"id": str(number), "text": text, "gold": topic, "gold_urgent": urgent})
    return sorted(made, key=lambda ticket: ticket["gold"])


def answer_for(ticket):
    return {"topic": ticket["gold"], "urgent": ticket["gold_urgent"]}


def knowing(records):
    """A model server's `reply`."""
    answers = {ticket["text"]: json.dumps(answer_for(ticket)) for ticket in records}
    return lambda call: answers[call.prompt]
