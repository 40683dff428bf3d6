"""Following each accepted job to its outcome, from a process that did not submit it."""

import inferd
from soak.clients import job_input, may_be_cancelled
from soak.models import same


class Audit:
    def __init__(self, board, client):
        self._board, self._client, self._offset = board, client, 0
        self._ids = {}
        self.outcomes = {}

    def catch_up(self, patience):
        entries, self._offset = self._board.read("jobs", self._offset)
        for entry in entries:
            id = entry["id"]
            if self._ids.setdefault(entry["number"], id) != id:
                self._board.violate("second job", f"{id} has the key {entry['number']}")
            try:
                state = self.outcomes.get(id) or self._follow(entry, patience)
            except inferd.NotFound:
                self._board.violate("lost job", id)
            except inferd.DeadlineExceeded:
                return self._board.violate("hang", f"job {id} does not end")
            else:
                self.outcomes[id] = state
                if entry.get("state", state) != state:
                    self._board.violate("second outcome", f"{entry}, and then {state}")
        return None

    def close(self, patience):
        """Once nobody submits: the store has the accepted jobs, as they ended, and no others."""
        self.catch_up(patience)
        stored = {
            job.id: job.state
            for job in self._client.jobs(model="add", limit=None, timeout=patience)
        }
        for id, state in self.outcomes.items():
            if (last := stored.pop(id, None)) != state:
                self._board.violate("second outcome" if last else "lost job", f"{id} had {state}")
        for id in stored:
            self._board.violate("second job", f"nobody was given {id}")

    def _follow(self, entry, patience):
        job, number = (
            self._client.job(entry["id"], timeout=patience).wait(patience),
            entry["number"],
        )
        if job.state == "succeeded":
            if not same(job.result(patience)["y"], job_input(number) + 1):
                self._board.violate("wrong answer", f"from job {job.id}")
        elif job.state == "cancelled":
            if not may_be_cancelled(number):
                self._board.violate("lost job", f"nobody cancelled {job.id}")
        else:
            self._board.violate("lost job", f"{job.id} failed: {job.error}")
        return job.state
