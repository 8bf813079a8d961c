"""Price order lines. The shop's own format is read strictly, and what people typed by hand is guessed at."""

import re
from datetime import date
from decimal import Decimal

import batchrun

# Made-up rates.
EUROS = {"EUR": Decimal(1), "USD": Decimal("0.92"), "GBP": Decimal("1.17")}
SYMBOLS = {"€": "EUR", "$": "USD", "£": "GBP"}
NUMBERS = {word: count for count, word in enumerate(["one", "two", "three", "four", "five", "six"], 1)}
FREE_FORMS = [
    r"(?P<count>\w+) of the (?P<product>[\w ]+), (?P<symbol>[€$£])(?P<each>[\d.]+) each",
    r"(?P<product>[\w ]+) \((?P<count>\d+) pcs\) for (?P<symbol>[€$£])(?P<each>[\d.]+) apiece",
]


def price(row):
    """No result is an `Empty` failure, which goes to the fallback."""
    if line := re.fullmatch(r"(\d+) x (.+) @ ([\d.]+) ([A-Z]{3})", row["line"]):
        return _priced(row, int(line[1]), line[2], line[3], line[4])
    return None


def free_text(row):
    for form in FREE_FORMS:
        if line := re.fullmatch(form, row["line"]):
            quantity = NUMBERS.get(line["count"]) or int(line["count"])
            return _priced(row, quantity, line["product"], line["each"], SYMBOLS[line["symbol"]])
    raise batchrun.PermanentError(f"no quantity or price in {row['line']!r}")


def _priced(row, quantity, product, each, currency):
    if currency not in EUROS:
        raise batchrun.PermanentError(f"no exchange rate for {currency!r}")
    total = round(quantity * Decimal(each) * EUROS[currency], 2)
    week = date.fromisoformat(row["placed"]).isocalendar().week
    return {"product": product, "quantity": quantity, "total_eur": float(total), "week": week}
