"""One soak: starting its processes, killing them, and watching them."""

import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import disks
import inferd
from harness import Daemon, free_port, wait_until
from processes import children
from small_models import FATAL
from soak import clients, models
from soak.audit import Audit
from soak.board import ROLES, Board
from soak.gauges import Gauge

STAGES = (
    ({"daemon": 1, "engine": 2, "client": 2}, 0.6),
    ({"engine": 2, "client": 1}, 0.2),
    ({"client": 1}, 0.2),
)
"""Whom to kill, and the share of the kills. The daemon and then the engine are left to grow old."""
CRASH_EVERY, FILL_EVERY = 4, 9
"""So many outages apart, a model crashes the engine too, and the disk is full throughout one."""


class Violated(Exception):
    pass


class Soak:
    def __init__(self, kills, requests, growth, patience=60, env=None):
        """`growth` is the `Reading` by which a process may grow."""
        self._growth = growth
        self._wanted_kills, self._wanted_requests, self._patience = kills, requests, patience
        tcp = f"127.0.0.1:{free_port()}"
        self.daemon = Daemon(env=env, memory_budget=models.BUDGET, max_run_memory=models.RUN_MEMORY)
        self._disk = self.daemon.folder / "disk"
        self.daemon.settings |= {f"{each}_dir": self._disk / each for each in ("state", "cache")}
        self._crashes = Counter()
        self.daemon.settings["listen"] = [self.daemon.address, tcp]
        self._addresses = {"lane": self.daemon.address, "grpc": tcp}
        self.board = Board(self.daemon.folder)
        self.kills, self.figures, self._workers = Counter(), {}, {}
        self._gauges = [Gauge(name) for name in ("daemon", "engine", "client")]
        self._longest_silence, self._over = (0.0, ""), threading.Event()
        self._spawner = multiprocessing.get_context("forkserver")
        self._spawner.set_forkserver_preload(["soak.clients"])

    def run(self):
        """Return the violations."""
        with closing(self.daemon), ExitStack() as stack:
            self._disk.mkdir()
            disks.mount(self._disk, "size=8g")  # Without that right, the disk is never full.
            stack.callback(disks.unmount, self._disk)
            stack.callback(self._end_all)
            with suppress(Violated):
                self._run(stack)
            self._count_deaths()  # Also after a failed call, which a crash would explain.
            if violations := self.board.violations:
                log = (self.daemon.folder / "log").read_text().splitlines()
                self.figures["end of the log"] = "\n".join(["", *log[-30:]])
            return violations

    def _run(self, stack):
        folder, start = self.daemon.folder, time.monotonic()
        models.build(folder)
        self._client = client = stack.enter_context(clients.join(self.daemon.start().address))
        client.load(folder / f"swap{models.factor(0)}.onnx", "swap")
        for name in [
            "add",
            "divide",
            "hungry",
            *(f"table{table}" for table in range(models.TABLES)),
        ]:
            client.load(folder / f"{name}.onnx", name)
        client.load(folder / "shifts.onnx", options={"batching": "off", "threads": 2})
        for role in ROLES:
            self._spawn(role)
        audit = Audit(self.board, client)
        threads = [self._repeat(self._watch), self._repeat(lambda: audit.catch_up(self._patience))]
        self._kill_in_stages()
        self.board["stop"] = True
        self._until(lambda: not any(worker.is_alive() for worker in self._workers.values()))
        self._over.set()
        for thread in threads:
            thread.join()
        audit.close(self._patience)
        for gauge in self._gauges:
            self.figures[gauge.name] = gauge.judge(self.board, self._growth)
        self._sum_up(client, audit, time.monotonic() - start)

    def _kill_in_stages(self):
        for weights, share in STAGES:
            count, start = round(share * self._wanted_kills), self.board.requests
            deck = list(Counter(weights).elements())
            victims = (deck * count)[:count]
            random.shuffle(victims)
            # The last stage has at least half of the requests, with its kills spread among them.
            requests = max(self._wanted_requests - start, self._wanted_requests // 2)
            for done, victim in enumerate(victims, start=1):
                time.sleep(random.uniform(0, 0.3))
                self._kill(victim)
                if deck == ["client"]:
                    goal = start + requests * done / count
                    self._until(lambda goal=goal: self.board.requests >= goal)

    def _kill(self, victim):
        outage = 0 if victim == "client" else 1 + self.kills["daemon"] + self.kills["engine"]
        is_full = outage % FILL_EVERY == 2 and self._disk.is_mount()
        with self._full_disk() if is_full else nullcontext():
            self.kills[victim] += 1
            getattr(self, f"_kill_{victim}")()
        if outage % CRASH_EVERY == 1:
            self._outage(self._crash)

    @contextmanager
    def _full_disk(self):
        self.board["full_disks"] += 1
        size = shutil.disk_usage(self._disk).used + (64 << 20)  # So that it fills quickly.
        disks.mount(self._disk, f"remount,size={size}")
        with disks.kept_full(self._disk):
            yield
            time.sleep(1)
        disks.mount(self._disk, "remount,size=8g")
        self._until(lambda: not any(disk.warning for disk in self._client.status().disks))
        self.board["full_disks"] += 1

    def _crash(self):
        """Send an input that kills the engine, by each way in turn. Only that call may fail."""
        client, way = self._client, ("step", "call", "job")[self._crashes.total() % 3]
        if client.model("divide").set_aside:
            client.update("divide", reinstate=True)
        self._crashes[way] += 1
        with suppress(inferd.EngineCrashed, inferd.StateLost, inferd.FailedPrecondition):
            if way == "step":
                with client.session() as session:
                    session.infer("divide", FATAL)
            elif way == "call":
                client.infer("divide", FATAL)
            else:
                client.submit("divide", FATAL).result()

    def _kill_daemon(self):
        self._outage(lambda: self.daemon.restart(signal.SIGKILL))

    def _kill_engine(self):
        self._outage(lambda: os.kill(self._until(self._engine_pid), signal.SIGKILL))

    def _outage(self, cause):
        """It is over when calls are answered again by each path."""
        self.board["outages"] += 1
        cause()
        self._see_steps(["steady", "lane", "grpc", "submitter"], 2)
        self.board["outages"] += 1

    def _kill_client(self):
        role = random.choice(ROLES[1:])
        self._see_steps([role], 1)  # Or else the kill could hide a hang.
        time.sleep(random.uniform(0, 0.1))
        self._workers[role].kill()
        self._workers[role].join()
        self._spawn(role)

    def _spawn(self, role):
        self.board.beat(role)
        arguments = (role, self.daemon.folder, self._addresses)
        self._workers[role] = self._spawner.Process(target=clients.main, args=arguments)
        self._workers[role].start()

    def _see_steps(self, roles, count):
        goals = {role: self.board[role, "steps"] + count for role in roles}
        self._until(lambda: all(self.board[role, "steps"] >= goals[role] for role in roles))

    def _until(self, condition):
        """With no timeout, since a client that stalls becomes a violation."""
        while not self.board.violations:
            if value := condition():
                return value
            time.sleep(0.05)
        raise Violated

    def _repeat(self, step):
        def repeat():
            try:
                while not self._over.wait(0.25):
                    step()
            except Exception:
                if not self._over.is_set():
                    self.board.violate("failed call", traceback.format_exc())

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        return thread

    def _watch(self):
        pids = self.daemon.process.pid, self._engine_pid(), self._workers["steady"].pid
        for gauge, pid in zip(self._gauges, pids, strict=True):
            if not self.board["stop"]:
                gauge.read(pid)
        role = max(ROLES, key=self.board.silence)
        self._longest_silence = max(
            self._longest_silence, (silence := self.board.silence(role), role)
        )
        if silence > self._patience:
            self.board.violate("hang", f"{role} has waited for {silence:.0f} s")
            self._over.set()

    def _engine_pid(self):
        with suppress(OSError):
            return next(iter(children(self.daemon.process.pid, "inferd_daemon.engine")), None)

    def _count_deaths(self):
        killed = self.kills["engine"]
        if self.board.violations:
            time.sleep(1)  # A caller may have seen a death before the daemon has logged it.
        causes = [entry["cause"] for entry in self.daemon.logs("the engine died")]
        if (deaths := sum(f"signal {signal.SIGFPE:d} " not in cause for cause in causes)) > killed:
            self.board.violate("crash", f"{deaths} engines died, of {killed} that were killed")

    def _sum_up(self, client, audit, seconds):
        board, kills = self.board, self.kills
        incidents = client.history(timeout=self._patience).incidents
        evictions = sum(each.count for each in incidents if each.kind == "eviction")
        if left := client.sessions(timeout=self._patience):
            board.violate("leaked session", left)
        self._check_leases(client)
        for entry in self.daemon.logs():
            if "exception" in entry:
                board.violate("logged exception", entry)
        self.figures = {
            "time": f"{seconds:.0f} s",
            "kills": _split(kills),
            "requests": _split({path: board.total(path) for path in self._addresses}),
            "large requests": board.total("large"),
            "crashes": _split(self._crashes),
            "full disks": board["full_disks"] // 2,
            "hungry calls": board["hungry_calls"],
            "failed changes": board["failed_changes"],
            "temporary models": board["temporary_models"],
            "jobs": _split(Counter(audit.outcomes.values())),
            "swaps": board["swaps_done"],
            "evictions": evictions,
            "sessions": f"{board['sessions']} ({board['whole_sessions']} ran to their end)",
            "traces": board["traces"],
            "longest wait": "{:.1f} s, by {}".format(*self._longest_silence),
        } | self.figures

    def _check_leases(self, client):
        def left():
            names = [model.name for model in client.models() if model.temporary]
            return [*names, *(self._disk / "state/leases").glob("*")]

        try:
            wait_until(lambda: not left(), 10)
        except AssertionError:
            self.board.violate("leaked model", left())

    def _end_all(self):
        self._over.set()
        for worker in self._workers.values():
            worker.kill()
            worker.join()
        if self.daemon.process and self.board.violations:
            self.daemon.process.kill()


def _split(counts):
    parts = ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
    return f"{sum(counts.values()):,} ({parts})"
