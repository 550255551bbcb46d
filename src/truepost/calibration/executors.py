"""Distribute the simulations over the local cores, or over any executor."""

import os
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from queue import SimpleQueue
from typing import Any

import cloudpickle
import loky
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logcdf, _logprob

from truepost.calibration.experiments import MODEL_LOCK, find_custom_op_types
from truepost.calibration.results import SimulationResult
from truepost.calibration.simulation import Job
from truepost.core.threads import limit_blas_threads
from truepost.errors import InputError, SamplingError

type ResultCallback = Callable[[SimulationResult], None]

# Enough tasks to keep a cluster busy, and few enough to bound memory.
_MAX_PENDING_TASKS = 512
# A process must import PyMC, so each is started for at least this much work.
_MIN_SECONDS_PER_PROCESS = 6
# The remaining work is extrapolated from at least this much.
_MIN_TIMING_SECONDS = 0.5
# With more cores than this, threads mostly wait for the GIL.
_MAX_THREADED_CORES = 2
_MAX_POOL_ATTEMPTS = 3
_PARENT_POLL_SECONDS = 0.5
# A CustomDist registers its methods with these functions, and pickling it omits them.
_DISPATCHERS = (_logprob, _logcdf, _support_point, _change_dist_size)


def run_on_executor(job: Job, indices: list[int], on_result: ResultCallback, executor: Any) -> None:
    """Run on a `concurrent.futures.Executor` or a Dask client, which is left open."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    task = job.run_simulation if isinstance(executor, ThreadPoolExecutor) else _SerializedJob(job)
    try:
        _submit_tasks(executor, task, indices, on_result)
    except Exception as error:
        # Dask reports a lost worker or scheduler with several classes that share no base.
        is_dask_error = type(error).__module__.partition(".")[0] == "distributed"
        if not (is_dask_error or isinstance(error, BrokenExecutor | CancelledError)):
            raise
        raise SamplingError(
            f"The executor lost a worker ({type(error).__name__}) and cannot continue. With out=, "
            "the same call resumes from the last finished simulation."
        ) from error


class LocalScheduler:
    """Runs simulations on this machine.

    The first ones run in this process. That fills the compilation cache for the workers, raises
    errors with a local traceback, and measures whether the rest justifies starting processes.
    """

    def __init__(self, job: Job, indices: Iterable[int], on_result: ResultCallback) -> None:
        self._job, self._on_result = job, on_result
        self._pending = OrderedDict.fromkeys(indices)

    def run_all(self, cores: int | None) -> list[str]:
        """Run every simulation, and return notes for the report."""
        cores, initial_count = cores or loky.cpu_count(), len(self._pending) - 1
        self._run_until(lambda: len(self._pending) == initial_count)
        if self._job.experiment.releases_gil and 1 < cores <= _MAX_THREADED_CORES:
            # Extra threads run while others wait for the GIL, but would exceed a limit on cores.
            with ThreadPoolExecutor(cores * (2 if cores == loky.cpu_count() else 1)) as pool:
                _submit_tasks(
                    pool, self._job.run_simulation, list(self._pending), self._finish_task
                )
        start_time = time.monotonic()

        def choose_process_count() -> int:
            elapsed, remaining = time.monotonic() - start_time, len(self._pending)
            if elapsed <= _MIN_TIMING_SECONDS or remaining >= initial_count:
                return 0
            remaining_seconds = elapsed * remaining / (initial_count - remaining)
            return min(cores, remaining, int(remaining_seconds / _MIN_SECONDS_PER_PROCESS))

        self._run_until(lambda: choose_process_count() > 1)
        try:
            if self._pending:
                self._run_in_processes(choose_process_count())
        except _SerializationError as error:
            self._run_until(lambda: False)
            return [f"Only one core was used. {error}"]
        return []

    def _run_in_processes(self, count: int) -> None:
        task = _SerializedJob(self._job)
        for _ in range(_MAX_POOL_ATTEMPTS):
            # Unlike multiprocessing, loky neither forks nor runs the user's script again.
            pool = loky.ProcessPoolExecutor(
                count, initializer=_watch_parent, initargs=[os.getpid()]
            )
            try:
                startup = pool.submit(task.preload_job)
                self._run_until(startup.done)
                if self._pending:
                    startup.result()
                    # Killing the workers ends their tasks, and loky fails on cancelled ones.
                    _submit_tasks(pool, task, list(self._pending), self._finish_task, cancel=False)
                return
            except BrokenExecutor:
                continue
            finally:
                pool.shutdown(kill_workers=True)
        raise SamplingError(f"Worker processes died {_MAX_POOL_ATTEMPTS} times. Reduce cores.")

    def _run_until(self, should_stop: Callable[[], bool]) -> None:
        while self._pending and not should_stop():
            self._finish_task(self._job.run_simulation(next(iter(self._pending))))

    def _finish_task(self, result: SimulationResult) -> None:
        del self._pending[result.index]
        self._on_result(result)


def _submit_tasks(
    executor: Executor,
    task: Callable[[int], SimulationResult],
    indices: Iterable[int],
    on_result: ResultCallback,
    cancel: bool = True,
) -> None:
    """Pass results to `on_result` in order of completion, up to the first that is an error."""
    indices = iter(indices)
    pending: set[Future[SimulationResult]] = set()
    completed: SimpleQueue[Future[SimulationResult]] = SimpleQueue()
    try:
        while True:
            for index in islice(indices, _MAX_PENDING_TASKS - len(pending)):
                pending.add(future := executor.submit(task, index))
                future.add_done_callback(completed.put)
            if not pending:
                return
            pending.remove(future := completed.get())
            on_result(future.result())
    finally:
        for future in pending if cancel else ():
            future.cancel()


class _SerializationError(InputError):
    def __str__(self) -> str:
        return f"The model or its functions cannot be sent to another process: {self.args[0]}"


class _SerializedJob:
    """A pickled job, which each worker loads and compiles once."""

    def __init__(self, job: Job) -> None:
        op_types = find_custom_op_types(job.problem.model)
        methods = [
            {op_type: function.registry[op_type] for op_type in op_types & function.registry.keys()}
            for function in _DISPATCHERS
        ]
        try:
            self._payload = cloudpickle.dumps((job, methods))
        except (pickle.PicklingError, TypeError) as error:
            raise _SerializationError(str(error)) from error

    def preload_job(self) -> None:
        _load_job(self._payload)

    def __call__(self, index: int) -> SimulationResult:
        with MODEL_LOCK:
            job = _load_job(self._payload)
        with limit_blas_threads():
            return job.run_simulation(index)


@lru_cache(maxsize=2)
def _load_job(payload: bytes) -> Job:
    try:
        job, methods = pickle.loads(payload)
    except (ImportError, AttributeError) as error:
        raise _SerializationError(str(error)) from error
    for dispatcher, methods_by_op in zip(_DISPATCHERS, methods, strict=True):
        for op_type, method in methods_by_op.items():
            dispatcher.register(op_type, method)
    return job


def _watch_parent(parent_pid: int) -> None:
    """Make this worker process exit when its parent does, even by SIGKILL."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
