"""The client processes. Each repeats one kind of step, and checks what it is told."""

import multiprocessing
import os
import random
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np

import inferd
from inferd.client.blocking import connect
from soak import models
from soak.board import Board
from soak.models import LARGE, SMALL, rows, same

FOREVER = 3600
"""No client gives up by itself: the soak is what tells a hang."""


def job_input(number):
    return rows(number, LARGE if number % 200 == 7 else SMALL)


def join(address):
    while True:
        with suppress(inferd.Unavailable):
            return connect(address, reconnect_timeout=FOREVER)
        time.sleep(0.05)


class Worker:
    def __init__(self, role, board, addresses):
        self.role, self.board, self.random = role, board, random.Random()
        self.address = addresses["lane"]
        self.clients = {path: join(address) for path, address in addresses.items()}
        self.client = self.clients["lane"]

    def steady(self):
        self.call("grpc" if self.random.random() < 0.002 else "lane")

    def lane(self):
        self.call("lane", large=self.random.random() < 0.001)

    def grpc(self):
        self.call("grpc", large=self.random.random() < 0.01)
        time.sleep(0.01)

    def mixed(self):
        """Many calls in flight, which the engine joins into batches."""
        path = "grpc" if self.random.random() < 0.01 else "lane"
        xs = [rows(self.random.getrandbits(31), SMALL) for _ in range(48)]
        answers = self.clients[path].infer_many("add", [{"x": x} for x in xs])
        for x, answer in zip(xs, answers, strict=True):
            self.check(path, "add", same(answer["y"], x + 1))

    def evictor(self):
        path, table = self.random.choice(list(self.clients)), self.random.randrange(models.TABLES)
        x = np.array(self.random.sample(range(models.TABLE_ROWS), 64))
        y = self.clients[path].infer(f"table{table}", {"x": x})["y"]
        self.check(path, f"table{table}", same(y, models.table_entries(table, x)))
        if self.random.random() < 0.1:
            self.client.unload(self.random.choice(["add", "swap"]))
        time.sleep(0.4)

    def submitter(self):
        """After a kill or a refusal it sends the same key again, which must make no second job."""
        number, client = self.board["jobs_submitted"], self.random.choice([*self.clients.values()])
        with self.excused_by("full_disks", inferd.ResourceExhausted):
            job = client.submit("add", {"x": job_input(number)}, key=str(number))
            self.board.append("jobs", entry := {"number": number, "id": job.id})
            self.board["jobs_submitted"] = number + 1
            if may_be_cancelled(number):
                self.board.append("jobs", entry | {"state": job.cancel().state})
        time.sleep(0.04)

    def swapper(self):
        swap = self.board["swaps_begun"] = self.board["swaps_done"] + 1
        with self.excused_by("full_disks", inferd.ResourceExhausted):
            self.client.load(self.board.folder / f"swap{models.factor(swap)}.onnx", "swap")
            self.board["swaps_done"] = swap
        time.sleep(1)

    def meddler(self):
        """Changes that cannot work, to the model that the others call most."""
        source = self.board.folder / self.random.choice(["broken.onnx"] * 3 + ["oversized.onnx"])
        with suppress(inferd.LoadFailed, inferd.ResourceExhausted):
            self.client.load(source, "add")
        if (version := self.client.model("add").version) != 1:
            self.board.violate("wrong answer", f"{source.name} became version {version}")
        self.board["failed_changes"] += 1
        time.sleep(4)

    def glutton(self):
        """A call that needs too much memory, in two tensors or in each, and then one that fits."""
        path, floats = self.random.choice(list(self.clients)), models.RUN_MEMORY // 4
        try:
            self.clients[path].infer("hungry", {"n": [self.random.choice([3, 400]) * floats // 4]})
            self.board.violate("wrong answer", "a call took more than max_run_memory")
        except inferd.ResourceExhausted:
            self.board["hungry_calls"] += 1
        self.check(path, "hungry", self.clients[path].infer("hungry", {"n": [1000]})["y"] == 2)
        time.sleep(1)

    def borrower(self):
        """A temporary model, which has to go with its client however that ends."""
        name, k = f"borrowed-{self.random.getrandbits(32)}", models.factor(0)
        x = rows(self.random.getrandbits(31), SMALL)
        with (
            self.excused_by("outages", inferd.NotFound),
            self.excused_by("full_disks", inferd.ResourceExhausted),
            join(self.address) as own,
        ):
            own.load(self.board.folder / f"swap{k}.onnx", name, temporary=True)
            self.check("lane", name, same(own.infer(name, {"x": x})["y"], x * k))
            self.board["temporary_models"] += 1
            time.sleep(1)

    def tracer(self):
        """These calls are not sent again, so an outage can fail them."""
        with suppress(inferd.FailedPrecondition, inferd.Unavailable, inferd.ResourceExhausted):
            self.client.stop_trace()  # That of a tracer who was killed.
        failures = inferd.Unavailable, inferd.FailedPrecondition, inferd.NotFound
        with (
            self.excused_by("outages", *failures),
            self.excused_by("full_disks", inferd.ResourceExhausted),
        ):
            with self.client.trace(sample=self.random.choice([1, 20]), runs=200) as capture:
                time.sleep(0.2)
            self.client.pull_trace(capture.id).report()
            self.client.remove_trace(capture.id)
            self.board["traces"] += 1
        time.sleep(1)

    def reloader(self):
        """Long and short runs of a model that has just been loaded, as traces start around them."""

        def call(count):
            x = np.random.default_rng().integers(0, 999, (count, models.SHIFTED_WIDTH)).astype("f")
            y = self.client.infer("shifts", {"x": x})["y"]
            return same(y, np.roll(x, models.SHIFTS, axis=1))

        self.client.unload("shifts")
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(call, 4096)
            while not long.done():
                self.check("lane", "shifts", call(1))
                time.sleep(0.01)
            self.check("lane", "shifts", long.result())
        time.sleep(0.5)

    def talker(self):
        """A session, which carries a sum and must get one version of the swapped model."""
        path = self.random.choice(list(self.clients))
        x = rows(self.random.getrandbits(20), LARGE if self.random.random() < 0.02 else SMALL)
        self.board["sessions"] += 1
        with self.excused_by("outages", inferd.StateLost):
            with self.clients[path].session({"y": "x"}) as session:
                handle, factors = session.upload(x), set()
                for _ in range(self.random.randrange(1, 40)):
                    z = session.infer("swap", {"x": handle}, outputs=["z"], keep=["y"])["z"]
                    factors.add(int(z[0, 0] - x[0, 0]))
                    for _ in range(5):
                        session.infer("add", {})
                    y = session.infer("add", {}, outputs=["y"])["y"]
                    self.check(
                        path, "a session", len(factors) == 1 and same(y, x * max(factors) + 6)
                    )
                    time.sleep(0.01)
            self.board["whole_sessions"] += 1

    def call(self, path, large=False):
        x = rows(number := self.random.getrandbits(31), LARGE if large else SMALL)
        self.board[self.role, "large"] += large
        if number % 4:
            return self.check(
                path, "add", same(self.clients[path].infer("add", {"x": x})["y"], x + 1)
            )
        oldest = self.board["swaps_done"]
        answer = self.clients[path].infer("swap", {"x": x})
        factors = map(models.factor, range(oldest, self.board["swaps_begun"] + 1))
        right = any(same(answer["y"], x * k) and same(answer["z"], x + k) for k in factors)
        return self.check(path, "swap", right)

    def check(self, path, model, right):
        self.board[self.role, path] += 1
        if not right:
            self.board.violate("wrong answer", f"to {self.role}, from {model} by {path}")
            time.sleep(1)

    @contextmanager
    def excused_by(self, event, *errors):
        """Suppress these errors, if such an event overlaps the block."""
        before = self.board[event]
        try:
            yield
        except errors:
            if self.board[event] == before and before % 2 == 0:
                raise

    def run(self):
        board, step = self.board, getattr(self, self.role)
        while not board["stop"]:
            step()
            board[self.role, "steps"] += 1
            board.beat(self.role)


def may_be_cancelled(number):
    return number % 10 == 7


def main(role, folder, addresses):
    def end_with_parent():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    board = Board(folder)
    try:
        Worker(role, board, addresses).run()
    except Exception:
        board.violate("failed call", f"in {role}\n{traceback.format_exc()}")
