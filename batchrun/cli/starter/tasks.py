"""The function gets each row as a dict of text, and returns anything that JSON can hold.

It may raise batchrun.Skip, TransientError (try again), PermanentError or FatalError (stop the batch).
"""

TEAMS = {"billing": ("invoice", "charge", "refund"), "technical": ("error", "crash", "log in")}


def triage(row: dict[str, str]) -> dict[str, object]:
    text = row["text"].lower()
    teams = [team for team, words in TEAMS.items() if any(word in text for word in words)]
    return {"team": teams[0] if teams else "other", "urgent": "today" in text}
