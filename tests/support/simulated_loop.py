"""An event loop whose clock jumps to the next timer, so that hours pass in no time."""

from batchrun.engine.clock import AwakeLoop


class SimulatedLoop(AwakeLoop):
    def __init__(self):
        super().__init__()
        self.now, select = 0.0, self._selector.select

        def select_without_waiting(timeout):
            ready = select(0 if timeout is not None else None)
            if not ready and timeout:
                self.now += timeout
            return ready

        self._selector.select = select_without_waiting

    def time(self):
        return self.now
