"""Weighted fair queuing, which orders the work of competing requests so that none holds up the others."""

MAX_SHARES = 16
"""The most equal shares that the resource counts as having.

So however many requests come, those that overtake a job cost at most this many times as much as it does.
"""


class FairQueue:
    """Gives each job a virtual finish time. Serving jobs in that order shares a resource between requests.

    The finish time is when the job would end if all requests that have work were served at once, at equal
    rates. So jobs of one size run in order of arrival, a small job overtakes a large one, a request with many
    jobs takes turns with the others, and no job starves. Costs may be in any unit, such as tokens.
    """

    def __init__(self) -> None:
        # The work that a request would have been given if it had had jobs from the start.
        self._virtual_time = 0.0
        # By request id, the finish time of its last job, for as long as that is in the future.
        self._last_finish_times: dict[str, float] = {}

    def add(self, request_id: str, cost: float) -> float:
        """Returns the virtual finish time of a new job, which follows its request's earlier jobs."""
        start_time = self._last_finish_times.get(request_id, self._virtual_time)
        self._last_finish_times[request_id] = start_time + cost
        return start_time + cost

    def advance(self, cost: float) -> None:
        """Records that this much work has been done, on any job."""
        finish_times = self._last_finish_times
        while finish_times:
            num_shares = min(len(finish_times), MAX_SHARES)
            next_finish_time = min(finish_times.values())
            cost_until_then = (next_finish_time - self._virtual_time) * num_shares
            if cost < cost_until_then:
                self._virtual_time += cost / num_shares
                return
            cost -= cost_until_then
            self._virtual_time = next_finish_time
            finish_times = {key: time for key, time in finish_times.items() if time > next_finish_time}
            self._last_finish_times = finish_times

    def cancel(self, request_id: str, cost: float) -> None:
        """Takes back the cost of a job, or of a part of one, that will not be done."""
        last_finish_time = self._last_finish_times.pop(request_id, self._virtual_time)
        finish_time = max(last_finish_time - cost, self._virtual_time)
        if finish_time > self._virtual_time:
            self._last_finish_times[request_id] = finish_time
        # The rest has been credited to this request already, out of work that was done for the others.
        # Charging them for it keeps the virtual time from falling behind.
        self.advance(cost - (last_finish_time - finish_time))
