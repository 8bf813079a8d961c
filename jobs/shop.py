"""The support agent's tools. A refund is a line in refunds.csv, in the current folder."""

import csv
from pathlib import Path

import batchrun

ORDERS = Path(__file__).parent.parent / "sample_data" / "orders.csv"
REFUNDS = Path("refunds.csv")


def find_order(order_id: str) -> dict:
    """Look up one order.

    Args:
        order_id: As the customer gives it, such as A-1004.
    """
    with ORDERS.open(encoding="utf-8", newline="") as file:
        for order in csv.DictReader(file):
            if order["order_id"] == order_id:
                return order
    raise batchrun.PermanentError(f"there is no order {order_id!r}")


def refund(order_id: str, reason: str, ctx: batchrun.Context) -> str:
    """Pay a whole order back.

    Args:
        order_id: The order to refund.
        reason: A few words, for the books.
    """
    if order_id not in ctx.row["text"]:
        raise batchrun.PermanentError("only an order that the customer names can be refunded")
    find_order(order_id)
    with REFUNDS.open("a", encoding="utf-8", newline="") as file:
        # The apostrophe keeps a spreadsheet from running what the model wrote.
        csv.writer(file).writerow([ctx.idempotency_key, order_id, f"'{reason}"])
    return f"{order_id} is refunded"


def was_refunded(ctx: batchrun.Context) -> bool:
    """Asked only when a refund was cut off."""
    return REFUNDS.exists() and ctx.idempotency_key in REFUNDS.read_text("utf-8")
