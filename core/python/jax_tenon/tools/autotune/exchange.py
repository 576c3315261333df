"""Carries records from one machine to another, as one file."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jax_tenon.api.errors import TenonError
from jax_tenon.choices import records
from jax_tenon.choices.records import Stored
from jax_tenon.choices.trial import Trial, key_of

_KIND = "tenon tuning records"


class Tally(NamedTuple):
    records: int
    winners: int
    passed_over: int = 0  # files that are damaged, or winners that have failed or been beaten here


def export_records(path: Path) -> Tally:
    found = [records.read_stored(file) for file in records.record_files()]
    whole = [stored for stored in found if stored is not None]
    entries = [
        x.to_json() | {"trials": list(map(records.trial_to_json, records.read_trials(x.record)))}
        for x in whole
    ]
    text = json.dumps({"kind": _KIND, "format": records.FORMAT, "records": entries}, indent=1) + "\n"
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            _read(path)
        except TenonError:
            raise TenonError(f"{path} is not an earlier export, so it is left alone.") from None
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            path.write_text(text)
        else:
            with tempfile.TemporaryDirectory(dir=path.parent) as staging:
                Path(staging, "draft").write_text(text)
                Path(staging, "draft").replace(path)
    except OSError as error:
        raise TenonError(f"Cannot write {path}: {error.strerror}.") from None
    return Tally(len(whole), sum(bool(x.choice) for x in whole), len(found) - len(whole))


def import_records(path: Path) -> Tally:
    """Trials are merged, and of two winners the faster stays. A file with any fault changes nothing."""
    entries = _read(path)
    records.check_writable()
    taken = passed_over = 0
    try:
        for stored, trials in entries:
            earlier = records.read_trials(stored.record)
            known = set(map(_identity, earlier))
            records.append_trials(stored.record, [trial for trial in trials if _identity(trial) not in known])
            ours = records.stored_for(stored.record)
            if stored.choice is None or (ours is not None and ours.choice == stored.choice):
                continue
            is_faster = ours is None or ours.seconds is None or (stored.seconds or 0) < ours.seconds
            if is_faster and not records.has_failed(stored.choice, earlier):
                records.write_stored(stored)
                taken += 1
            else:
                passed_over += 1
    except OSError as error:
        raise TenonError(f"Cannot write to {records.records_folder()}: {error.strerror}.") from None
    return Tally(len(entries), taken, passed_over)


def _identity(trial: Trial) -> tuple[str, str | None]:
    return key_of(trial.candidate), trial.failure


def _read(path: Path) -> list[tuple[Stored, list[Trial]]]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise TenonError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise TenonError(f"{path} is not JSON, or is cut short: {error}.") from None
    if (
        not isinstance(content, dict)
        or content.get("kind") != _KIND
        or not isinstance(content.get("records"), list)
    ):
        raise TenonError(f"{path} was not written by `tenon tune --export`.")
    if content.get("format") != records.FORMAT:
        raise TenonError(
            f"{path} has format {content.get('format')!r}. This Tenon knows only {records.FORMAT}."
        )
    return [_entry(path, number, entry) for number, entry in enumerate(content["records"], 1)]


def _entry(path: Path, number: int, entry: Any) -> tuple[Stored, list[Trial]]:
    stored = Stored.from_json(entry)
    if stored is not None and isinstance(entry.get("trials"), list):
        trials = [trial for x in entry["trials"] if (trial := records.trial_from_json(x)) is not None]
        if len(trials) == len(entry["trials"]):
            return stored, trials
    raise TenonError(f"Record {number} of {path} is damaged.")
