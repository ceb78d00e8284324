"""Whether a node's launch is still the run's. The node may have slept through its end."""

from trainer.run.directory import RunDir


class Standing:
    """Compares the run directory with what it held when this node started.

    A lease says nothing once it is released, so this goes by the records that stay.
    """

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._offset = run.events.size()
        self._finished = False
        self._old_request = run.stop_request()
        # The tokens of the leases from before this node, and of those seen with its own config.
        self.leases = set(run.launches())

    def is_asked_to_stop(self) -> bool:
        """Whether `pitstop stop` has been run since, whichever node held the lease then."""
        return self.run.stop_request() not in ("", self._old_request)

    def has_finished(self) -> bool:
        """Whether the run has reached its end or has stopped since."""
        for row, offset in self.run.events.read(self._offset):
            self._offset = offset
            self._finished = self._finished or row.get("event") == "finish"
        return self._finished

    def is_overtaken(self) -> bool:
        """Whether the latest attempt began under a lease that this node knows nothing of."""
        return not self.leases.issuperset(self.run.launches()[-1:])
