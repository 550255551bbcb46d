"""A checkpoint of finished simulations, from which an interrupted run resumes.

The file is append-only JSON Lines. The header identifies the run, and each further line holds one
result. A truncated line is skipped, so its simulation runs again.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from truepost.calibration.identity import identify_run, matches_format_1_model
from truepost.calibration.results import SimulationResult
from truepost.calibration.sampler_versions import get_sampler_versions
from truepost.calibration.simulation import Job
from truepost.errors import InputError

# Format 2 adds the sampler's versions to the header, and op state to the digest of the model.
_FORMAT_1, _FORMAT = "truepost simulations 1", "truepost simulations 2"
# A header has a few hundred bytes. The limit avoids reading a large unrelated file.
_MAX_HEADER_BYTES = 100_000
# The JSON keys of a result, which saved files fix, and the field that each one fills.
_RESULT_SCHEMA = {
    "index": "index",
    "ranks": "ranks",
    "summaries": "data_summaries",
    "ess": "ess",
    "kept": "kept",
    "divergent_share": "divergence_rate",
    "error": "error",
    "boundary_fraction": "boundary_divergence_rate",  # Since format 2.
}


class Checkpoint:
    def __init__(self, directory: str | PathLike[str]) -> None:
        self.path = Path(directory) / "simulations.jsonl"
        self._header = self._read_header()
        self._pending_header = ""

    @property
    def seed(self) -> int | None:
        """The seed of the run that is being resumed, if there is one."""
        return self._header.get("seed")

    def resume(self, job: Job) -> Iterator[SimulationResult]:
        """The saved results, after verifying that they belong to `job`."""
        identity, versions = identify_run(job), get_sampler_versions(job.sampler)
        if not self._header:
            # The header is written with the first result, so that a run which fails to start
            # does not claim the directory.
            header = {"format": _FORMAT, **identity, "sampler versions": versions}
            self._pending_header = json.dumps(header)
            self._append_text("")
            return self._read_results()
        changes = [part for part in identity if identity[part] != self._header.get(part)]
        if self._header["format"] == _FORMAT_1 and "model" in changes:
            # The saved results can be replayed only if the rest of the run is unchanged.
            results = self._read_results() if changes == ["model"] else ()
            if matches_format_1_model(job, self._header.get("model"), results):
                changes.remove("model")
        changes += [
            f"version of {package} ({saved}, now {versions[package]})"
            for package, saved in self._header.get("sampler versions", {}).items()
            if versions.get(package, saved) != saved
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with a different {' and '.join(changes)}, so it cannot "
                "be resumed. Choose another output directory, or delete that file."
            )
        return self._read_results()

    def append_result(self, result: SimulationResult) -> None:
        # The line break comes first, so that it also terminates a truncated line.
        self._append_text(f"{self._pending_header}\n{_encode_result(result)}")
        self._pending_header = ""

    def _read_results(self) -> Iterator[SimulationResult]:
        with self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError):
                    yield _decode_result(line)

    def _append_text(self, text: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from error

    def _read_header(self) -> dict[str, Any]:
        if not self.path.is_file() or not self.path.stat().st_size:
            return {}
        with self.path.open("rb") as file, suppress(ValueError):
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
            if isinstance(header, dict) and header.get("format") in (_FORMAT_1, _FORMAT):
                return header
        raise InputError(f"{self.path} is not a checkpoint. Choose another output directory.")


def _encode_result(result: SimulationResult) -> str:
    record = {key: getattr(result, field) for key, field in _RESULT_SCHEMA.items()}
    return json.dumps(record, default=np.ndarray.tolist)


def _decode_result(line: bytes) -> SimulationResult:
    record = json.loads(line)
    record["ranks"] = {name: np.array(ranks) for name, ranks in record["ranks"].items()}
    return SimulationResult(**{_RESULT_SCHEMA[key]: value for key, value in record.items()})
