"""The cluster's nodes, as the driver sees them: which are fit for use, and which gets the next worker."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import __version__
from ...errors import UsageError
from . import direct
from .cluster import DriverSettings
from .supervisor import Supervisor

# Ray takes a while to notice that a node is dead, so one that has just failed goes last for this long.
AVOIDING_TIME = 60.0


def last_line(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks. A long line is cut after a sentence."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    if not lines:
        return type(error).__name__
    line = lines[-1].strip()
    if len(line) > 300:
        line = line[:300].rsplit(". ", 1)[0]
    return line.rstrip(".")


def _problem(version: Any) -> str | None:
    """What a supervisor's answer says is wrong with its node."""
    try:
        found = ray.get(version)
    except RayError as error:
        return f"cannot start batchrun ({last_line(error)})"
    return None if found == __version__ else f"has batchrun {found}"


@dataclass
class Node:
    host: str
    # Ray's handle to the node's Supervisor.
    supervisor: Any
    # Ray's future of where that listens. None if messages go through Ray.
    direct_address: Any = None


class Nodes:
    """The nodes that have CPUs, and the supervisor on each."""

    def __init__(self, settings: DriverSettings) -> None:
        self._supervisor_class: Any = ray.remote(Supervisor)
        self._supervisor_arguments = ray.put(settings.files), settings.current_folder, settings.mark
        self._may_connect_directly = direct.is_allowed(settings.address)
        # These three are by node id.
        self._in_use: dict[str, Node] = {}
        self._workers: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}

    def living(self) -> list[dict[str, Any]]:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]

    def check(self) -> int:
        """Returns how many CPUs there are."""
        answers = [(node, self._use(node).supervisor.version.remote()) for node in self.living()]
        problems = {node["NodeID"]: _problem(answer) for node, answer in answers}
        # Asked again, because a node that had just died was still listed.
        if not (nodes := self.living()):
            raise UsageError("The Ray cluster has no node with a CPU. Add one, then run again.")
        for node in nodes:
            if problem := problems.get(node["NodeID"]):
                raise UsageError(
                    f"The Ray node {node['NodeManagerAddress']} {problem}. "
                    f"Install batchrun {__version__} beside Ray on every node."
                )
        return max(1, int(sum(node["Resources"]["CPU"] for node in nodes)))

    def _use(self, listed: dict[str, Any]) -> Node:
        """`listed` is one of `living()`. Its supervisor is started unless it has one."""
        node_id = listed["NodeID"]
        if node_id not in self._in_use:
            # Ray must repeat nothing: only the job's policy knows what is safe to.
            supervisor = self._supervisor_class.options(
                num_cpus=0,
                max_restarts=0,
                max_task_retries=0,
                max_concurrency=100_000,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(*self._supervisor_arguments)
            node = self._in_use[node_id] = Node(listed["NodeManagerAddress"], supervisor)
            if self._may_connect_directly:
                node.direct_address = supervisor.listen.remote(node.host)
        return self._in_use[node_id]

    @contextlib.contextmanager
    def place(self, nodes: list[dict[str, Any]]) -> Iterator[Node]:
        """The node with the most room, for as long as one worker lives."""

        def load(node: dict[str, Any]) -> tuple[bool, float]:
            has_just_failed = (
                time.monotonic() - self._failed_at.get(node["NodeID"], -AVOIDING_TIME) < AVOIDING_TIME
            )
            return has_just_failed, (self._workers[node["NodeID"]] + 1) / node["Resources"]["CPU"]

        listed = min(nodes, key=load)
        node_id, node = listed["NodeID"], self._use(listed)
        self._workers[node_id] += 1
        try:
            yield node
        except RayError:
            self._failed_at[node_id] = time.monotonic()
            if self._in_use.get(node_id) is node:
                del self._in_use[node_id]
            raise
        finally:
            self._workers[node_id] -= 1
