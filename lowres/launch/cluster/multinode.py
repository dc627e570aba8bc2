"""Train on several nodes. Node 0 plans and decides; the others, its followers, start workers and report on them.

The launchers communicate through torch's TCPStore. Node 0 sends only the run folder's path, numbers and digests: the
followers read the plan from the shared run folder.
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

_JOIN_TIMEOUT_SECONDS = 600
# For heartbeats, the store and shared files. It is longer than NFS takes to show another node's file.
_TIMEOUT_SECONDS = 90
_EXIT_TIMEOUT_SECONDS = 10
_RESUME = "the same command on every node resumes"


class _Command(Schema):
    """Node 0's instruction to the followers: train a stage, or exit."""

    output_dir: str = ""  # of the stage to train; empty when the launch is over
    plan_digest: str = ""
    port: int = 0
    pause_after: int = 0
    exit_code: int = 0


class _Heartbeat(Schema):
    """The latest message from a follower to node 0."""

    beats: int = 0
    command_number: int = -1  # the number of the command that the report is about
    report: NodeReport = NodeReport()
    error: str = ""  # the error that ended the follower, if any
    exit_code: int = 0


class Cluster:
    """Node 0's control of all nodes. In a single-node launch it has no followers."""

    def __init__(self, address: NodeAddress, store: Any, nodes: int) -> None:
        self._address = address
        self._store = store
        self._followers = [_Follower(store, rank) for rank in range(1, nodes)]
        self._command_numbers = count()

    def run(self, plan: Plan, pause_after: int) -> OomReport | None:
        if not self._followers:
            return run_on_this_node(plan, pause_after)
        address = self._address._replace(port=_free_port())
        launch = prepare_launch(plan, plan.run.path, address)
        launch.write()
        plan_digest = digest([launch.files[PLAN_FILE]])
        folder = plan.stage.output_dir
        command = _Command(output_dir=folder, plan_digest=plan_digest, port=address.port, pause_after=pause_after)
        number = self._send(command)
        try:
            return run_workers(launch, pause_after=pause_after, others=self._followers)
        except LowresError as error:
            # If a follower's launcher was killed, the ranks that wait for it fail first. Report the real cause.
            for follower in self._followers if error.exit_code == ExitCode.RUN_FAILED else ():
                follower.require_alive()
            raise
        finally:
            self._store.set(f"end/{number}", "")

    def wait_for_all(self, say: Callable[[str], None]) -> None:
        deadline, announced = time.monotonic() + _JOIN_TIMEOUT_SECONDS, False
        while absent := [str(it.rank) for it in self._followers if not it.has_joined()]:
            if time.monotonic() > deadline:
                fix = f"run the same command there, with its --node-rank and --main-node {self._address.host_and_port}"
                raise LowresError(f"node {', '.join(absent)} did not join", fix=fix, exit_code=ExitCode.WRONG_MACHINE)
            if not announced:
                announced = True
                say(f"waiting for node {', '.join(absent)}, at {self._address.host_and_port}")
            time.sleep(POLL_SECONDS)

    def shut_down(self, exit_code: int) -> None:
        """Tell the followers to exit, and wait briefly for them, because the store ends with this process."""
        if self._followers:
            self._send(_Command(exit_code=exit_code))
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while not all(it.has_left() for it in self._followers) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _send(self, command: _Command) -> int:
        self._store.set(f"command/{(number := next(self._command_numbers))}", command.model_dump_json())
        for follower in self._followers:
            follower.command_number = number
        return number


class _Follower:
    """Node 0's view of another node."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self.rank = rank
        self.command_number = -1
        self._beats, self._stale_polls = -1, 0

    def has_joined(self) -> bool:
        return bool(self._store.check([f"heartbeat/{self.rank}"])) and bool(self._heartbeat())

    def has_left(self) -> bool:
        return bool(self._store.check([f"left/{self.rank}"]))

    def report(self) -> NodeReport:
        heartbeat = self._heartbeat()
        self._beats, self._stale_polls = heartbeat.beats, self._stale_polls + 1 if heartbeat.beats == self._beats else 0
        if self._stale_polls * POLL_SECONDS > _TIMEOUT_SECONDS or (self._stale_polls and self.has_left()):
            raise self._lost_error()
        return heartbeat.report if heartbeat.command_number == self.command_number else NodeReport()

    def require_alive(self) -> None:
        beats, deadline = self._heartbeat().beats, time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while self._heartbeat().beats == beats:
            if time.monotonic() > deadline:
                raise self._lost_error()
            time.sleep(POLL_SECONDS)

    def _lost_error(self) -> LowresError:
        return LowresError(f"node {self.rank} has stopped answering", fix=_RESUME, exit_code=ExitCode.RUN_FAILED)

    def ask_for_stack(self, rank: int) -> None:
        self._store.set(f"stack/{self.rank}", str(rank))

    def _heartbeat(self) -> _Heartbeat:
        heartbeat = _Heartbeat.model_validate_json(self._store.get(f"heartbeat/{self.rank}"))
        if heartbeat.error:
            raise LowresError(heartbeat.error, where=f"node {self.rank}", exit_code=heartbeat.exit_code)
        return heartbeat


@contextmanager
def lead_cluster(address: NodeAddress, nodes: int) -> Iterator[Cluster]:
    cluster = Cluster(address, _open_store(address) if nodes > 1 else None, nodes)
    exit_code = int(ExitCode.RUN_FAILED)
    try:
        yield cluster
        exit_code = 0
    except LowresError as error:
        exit_code = int(error.exit_code)
        raise
    finally:
        cluster.shut_down(exit_code)


def follow(address: NodeAddress, runs: Sequence[RunFolder], preflight: Callable[[Plan | None], object]) -> int:
    """Run node 0's commands, and return its exit code. `preflight` is called with None first, then with each plan."""
    from torch.distributed import DistError

    store, beats = _open_store(address), count()

    def send_heartbeat(**fields: Any) -> None:
        store.set(f"heartbeat/{address.rank}", _Heartbeat(beats=next(beats), **fields).model_dump_json())

    def run_command(number: int, command: _Command) -> None:
        preflight(plan := _wait_for_plan(command, runs, send_heartbeat))
        launch = prepare_launch(plan, plan.run.path, address._replace(port=command.port))
        with start_local_workers(launch, command.pause_after) as node:
            while not store.check([f"end/{number}"]):
                send_heartbeat(command_number=number, report=node.report())
                if store.check([key := f"stack/{address.rank}"]):
                    node.ask_for_stack(int(store.get(key)))
                    store.delete_key(key)
                time.sleep(POLL_SECONDS)

    try:
        if store.add(f"taken/{address.rank}", 1) > 1:
            raise LowresError(f"another launcher is node {address.rank}", fix="give each its own --node-rank")
        try:
            preflight(None)
            for number in count():
                while not store.check([f"command/{number}"]):
                    send_heartbeat()
                    time.sleep(POLL_SECONDS)
                if not (command := _Command.model_validate_json(store.get(f"command/{number}"))).output_dir:
                    break
                run_command(number, command)
        except LowresError as error:
            send_heartbeat(error=str(error), exit_code=int(error.exit_code))
            raise
        finally:
            with suppress(DistError):
                store.set(f"left/{address.rank}", "")
    except DistError as error:
        raise LowresError("node 0 has gone; see its log", fix=_RESUME, exit_code=ExitCode.RUN_FAILED) from error
    return command.exit_code


def _wait_for_plan(command: _Command, runs: Sequence[RunFolder], beat: Callable[[], None]) -> Plan:
    if (run := RunFolder(Path(command.output_dir))) not in runs:
        fix = "give every node the same stages, at the same paths"
        raise LowresError(f"node 0 trains into {run.path}, the `output_dir` of no stage here", fix=fix)
    deadline, path = time.monotonic() + _TIMEOUT_SECONDS, run.path / PLAN_FILE
    while True:
        if path.exists() and digest([path.read_text("utf-8")]) == command.plan_digest:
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
        timeout = timedelta(seconds=_JOIN_TIMEOUT_SECONDS)
        store = TCPStore(address.host, address.port, is_master=not address.rank, timeout=timeout)
    except DistError as error:
        action = "reach node 0" if address.rank else "listen"
        problem = f"cannot {action} at {address.host_and_port}: {str(error).splitlines()[0]}"
        fix = "give every node the same --main-node: node 0's name, and a port that is free there"
        raise LowresError(problem, fix=fix, exit_code=ExitCode.WRONG_MACHINE) from error
    store.set_timeout(timedelta(seconds=_TIMEOUT_SECONDS))
    return store


def _free_port() -> int:
    from accelerate.utils.other import get_free_port

    return int(get_free_port())
