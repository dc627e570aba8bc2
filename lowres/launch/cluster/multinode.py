"""Several nodes. The first plans and decides; the others start the workers that it asks for, and report on them.

Launchers talk through torch's TCPStore. Only numbers and digests go from the first to the others, which read the plan
from the shared run folder.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from lowres.config.schema import Schema
from lowres.errors import ExitCode, LowresError
from lowres.files.stamps import digest
from lowres.launch.configs import NodeAddress, prepare_launch
from lowres.launch.supervision.local_workers import POLL_SECONDS, NodeReport, start_local_workers
from lowres.launch.supervision.watchdog import run_on_this_node, run_workers
from lowres.plan.plan import Plan
from lowres.run.folder import PLAN_FILE, RunFolder, read_stored
from lowres.run.rank_status import OomReport

_JOINING_SECONDS = 600
# Longer than NFS takes to show another node's file.
_SILENT_SECONDS = 90
_PARTING_SECONDS = 10
_RESUME = "the same command on every node resumes"


class _Order(Schema):
    output_dir: str = ""  # of the stage to train; with none, the launch is over
    plan_digest: str = ""
    port: int = 0
    pause_after: int = 0
    exit_code: int = 0


class _Heartbeat(Schema):
    """A follower's latest."""

    beats: int = 0
    order: int = -1  # that the report is about
    report: NodeReport = NodeReport()
    error: str = ""  # with which it has left
    exit_code: int = 0


class Cluster:
    """On one node, it has no followers."""

    def __init__(self, address: NodeAddress, store: Any, nodes: int) -> None:
        self._address = address
        self._store = store
        self._followers = [_Follower(store, rank) for rank in range(1, nodes)]
        self._orders = count()

    def run(self, plan: Plan, pause_after: int) -> OomReport | None:
        if not self._followers:
            return run_on_this_node(plan, pause_after)
        address = self._address._replace(port=_free_port())
        launch = prepare_launch(plan, plan.run.path, address)
        launch.write()
        plan_digest = digest([launch.files[PLAN_FILE]])
        number = self._give(
            _Order(
                output_dir=plan.stage.output_dir, plan_digest=plan_digest, port=address.port, pause_after=pause_after
            )
        )
        try:
            return run_workers(launch, pause_after=pause_after, others=self._followers)
        except LowresError as error:
            # A killed launcher's workers end, and the ranks that they leave waiting fail first.
            for follower in self._followers if error.exit_code == ExitCode.RUN_FAILED else ():
                follower.require_answer()
            raise
        finally:
            self._store.set(f"end/{number}", "")

    def wait_for_all(self, say: Callable[[str], None]) -> None:
        deadline, said = time.monotonic() + _JOINING_SECONDS, False
        while absent := [str(it.rank) for it in self._followers if not it.has_joined()]:
            if time.monotonic() > deadline:
                fix = f"run the same command there, with its --node-rank and --main-node {self._address.host_and_port}"
                raise LowresError(f"node {', '.join(absent)} did not join", fix=fix, exit_code=ExitCode.WRONG_MACHINE)
            if not said:
                said = True
                say(f"waiting for node {', '.join(absent)}, at {self._address.host_and_port}")
            time.sleep(POLL_SECONDS)

    def dismiss(self, exit_code: int) -> None:
        """The store ends with this process, so the others get a moment to read it."""
        if self._followers:
            self._give(_Order(exit_code=exit_code))
        deadline = time.monotonic() + _PARTING_SECONDS
        while not all(it.has_left() for it in self._followers) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _give(self, order: _Order) -> int:
        self._store.set(f"order/{(number := next(self._orders))}", order.model_dump_json())
        for follower in self._followers:
            follower.order = number
        return number


class _Follower:
    """Another node, as the first sees it."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self.rank = rank
        self.order = -1
        self._beats, self._looks = -1, 0

    def has_joined(self) -> bool:
        return bool(self._store.check([f"word/{self.rank}"])) and bool(self._word())

    def has_left(self) -> bool:
        return bool(self._store.check([f"left/{self.rank}"]))

    def report(self) -> NodeReport:
        word = self._word()
        self._beats, self._looks = word.beats, self._looks + 1 if word.beats == self._beats else 0
        if self._looks * POLL_SECONDS > _SILENT_SECONDS or (self._looks and self.has_left()):
            raise self._lost()
        return word.report if word.order == self.order else NodeReport()

    def require_answer(self) -> None:
        beats, deadline = self._word().beats, time.monotonic() + _PARTING_SECONDS
        while self._word().beats == beats:
            if time.monotonic() > deadline:
                raise self._lost()
            time.sleep(POLL_SECONDS)

    def _lost(self) -> LowresError:
        return LowresError(f"node {self.rank} has stopped answering", fix=_RESUME, exit_code=ExitCode.RUN_FAILED)

    def ask_for_stack(self, rank: int) -> None:
        self._store.set(f"stack/{self.rank}", str(rank))

    def _word(self) -> _Heartbeat:
        word = _Heartbeat.model_validate_json(self._store.get(f"word/{self.rank}"))
        if word.error:
            raise LowresError(word.error, where=f"node {self.rank}", exit_code=word.exit_code)
        return word


@contextmanager
def leading(address: NodeAddress, nodes: int) -> Iterator[Cluster]:
    cluster, exit_code = Cluster(address, _open_store(address) if nodes > 1 else None, nodes), int(ExitCode.RUN_FAILED)
    try:
        yield cluster
        exit_code = 0
    except LowresError as error:
        exit_code = int(error.exit_code)
        raise
    finally:
        cluster.dismiss(exit_code)


def follow(address: NodeAddress, runs: Sequence[RunFolder], preflight: Callable[[Plan | None], object]) -> int:
    """The first node's exit code. `preflight` is called on joining, and then with each plan."""
    from torch.distributed import DistError

    store, beats = _open_store(address), count()

    def tell(**facts: Any) -> None:
        store.set(f"word/{address.rank}", _Heartbeat(beats=next(beats), **facts).model_dump_json())

    def carry_out(number: int, order: _Order) -> None:
        preflight(plan := _shared_plan(order, runs, tell))
        with start_local_workers(
            prepare_launch(plan, plan.run.path, address._replace(port=order.port)), order.pause_after
        ) as here:
            while not store.check([f"end/{number}"]):
                tell(order=number, report=here.report())
                if store.check([key := f"stack/{address.rank}"]):
                    here.ask_for_stack(int(store.get(key)))
                    store.delete_key(key)
                time.sleep(POLL_SECONDS)

    try:
        if store.add(f"taken/{address.rank}", 1) > 1:
            raise LowresError(f"another launcher is node {address.rank}", fix="give each its own --node-rank")
        try:
            preflight(None)
            for number in count():
                while not store.check([f"order/{number}"]):
                    tell()
                    time.sleep(POLL_SECONDS)
                if not (order := _Order.model_validate_json(store.get(f"order/{number}"))).output_dir:
                    break
                carry_out(number, order)
        except LowresError as error:
            tell(error=str(error), exit_code=int(error.exit_code))
            raise
        finally:
            with suppress(DistError):
                store.set(f"left/{address.rank}", "")
    except DistError as error:
        raise LowresError("node 0 has gone; see its log", fix=_RESUME, exit_code=ExitCode.RUN_FAILED) from error
    return order.exit_code


def _shared_plan(order: _Order, runs: Sequence[RunFolder], beat: Callable[[], None]) -> Plan:
    if (run := RunFolder(Path(order.output_dir))) not in runs:
        fix = "give every node the same stages, at the same paths"
        raise LowresError(f"node 0 trains into {run.path}, the `output_dir` of no stage here", fix=fix)
    deadline, path = time.monotonic() + _SILENT_SECONDS, run.path / PLAN_FILE
    while True:
        if path.exists() and digest([path.read_text("utf-8")]) == order.plan_digest:
            plan = read_stored(Plan, path)
            assert plan.train_data
            if (path := Path(plan.train_data.index)).exists():
                return plan
        if time.monotonic() > deadline:
            fix = "put `output_dir` and XDG_CACHE_HOME on a file system that all nodes share"
            raise LowresError(f"node 0 wrote {path}, and it is not here", fix=fix, exit_code=ExitCode.WRONG_MACHINE)
        beat()
        time.sleep(POLL_SECONDS)


def _open_store(address: NodeAddress) -> Any:
    from torch.distributed import DistError, TCPStore

    try:
        store = TCPStore(
            address.host, address.port, is_master=not address.rank, timeout=timedelta(seconds=_JOINING_SECONDS)
        )
    except DistError as error:
        action = "reach node 0" if address.rank else "listen"
        problem = f"cannot {action} at {address.host_and_port}: {str(error).splitlines()[0]}"
        fix = "give every node the same --main-node: node 0's name, and a port that is free there"
        raise LowresError(problem, fix=fix, exit_code=ExitCode.WRONG_MACHINE) from error
    store.set_timeout(timedelta(seconds=_SILENT_SECONDS))
    return store


def _free_port() -> int:
    from accelerate.utils.other import get_free_port

    return int(get_free_port())
