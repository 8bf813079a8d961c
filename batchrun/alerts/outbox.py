"""Send each recipient today's message, after those that it has missed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from .ledger import Ledger, Message
from .recipients import CommandFailed, NotDelivered, Recipient
from .troubles import clock_time


class Outbox:
    def __init__(self, ledger: Ledger, recipients: Sequence[Recipient]) -> None:
        self._ledger, self._recipients = ledger, recipients
        self.recipient_ids = sorted({recipient.id for recipient in recipients})
        # By recipient: the message, whether it tells of trouble, and its file if it has one.
        self._today: dict[str, tuple[Message, bool, Path | None]] = {}

    def put(self, message: Message, *, is_news: bool, is_success: bool) -> None:
        """Only news is kept for another try: a late word of success would fool a dead-man's switch."""
        wanted = {"trouble": is_news, "success": is_success, "always": True}
        for recipient in self._recipients:
            when = recipient.settings.when
            if wanted[when] and recipient.id not in self._today:
                is_kept = is_news and when != "success" and recipient.is_whole
                path = self._ledger.keep(recipient.id, message) if is_kept else None
                self._today[recipient.id] = (message, not is_success, path)

    def send(self) -> Iterator[str]:
        """Yields what went wrong with today's messages."""
        for recipient in {each.id: each for each in self._recipients}.values():
            message, is_trouble, path = self._today.pop(recipient.id, (None, False, None))
            try:
                for missed in self._ledger.undelivered(recipient.id):
                    if missed != path:
                        self._send_kept(recipient, missed, is_late=True)
            except NotDelivered:
                pass  # It was reported when it first failed, and `status` still shows it.
            try:
                if path:
                    self._send_kept(recipient, path, is_late=False)
                elif message:
                    recipient.send(message.text, message.summary, is_trouble=is_trouble)
            except NotDelivered as problem:
                yield f"{recipient.name} {problem}" + (" The next run sends the alert." if path else "")

    def _send_kept(self, recipient: Recipient, path: Path, *, is_late: bool) -> None:
        with self._ledger.claimed(path) as message:
            if not message:
                return
            delay = f"Delayed from {clock_time(message.at)}: " if is_late else ""
            try:
                recipient.send(delay + message.text, message.summary, is_trouble=True)
            except CommandFailed:
                again = None if message.is_last_try else msgspec.structs.replace(message, is_last_try=True)
                self._ledger.settle(path, again)
                raise
            self._ledger.settle(path, None)
