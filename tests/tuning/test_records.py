"""Tuning records, and the process that stands between a search and the user."""

import dataclasses
import json
import os
import random
import re
from pathlib import Path

import pytest

from jax_tenon import TenonError
from jax_tenon.choices.records import records_folder
from jax_tenon.runtime.driver import DriverTable
from jax_tenon.tuning import Record, Worker, search_seconds

RECORD = Record("tuner 1", {"shape": (3, 5)}, "Card", "units=32")
CHOICE = {"tile": 128}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    monkeypatch.delenv("TENON_TUNING", raising=False)
    return tmp_path / "records"


def test_a_record_answers_only_to_its_own_key(folder):
    RECORD.write({"tile": 64}, 2.0)
    RECORD.write(CHOICE, 1.0)
    assert RECORD.read() == CHOICE
    (file,) = folder.glob("*/*.json")
    assert json.loads(file.read_text())["key"]["problem"] == {"shape": [3, 5]}
    others = {"tuner": "tuner 2", "problem": {"shape": (5, 3)}, "device": "Card stand-in", "target": ""}
    for field, value in others.items():
        assert dataclasses.replace(RECORD, **{field: value}).read() is None


def test_damage_never_changes_a_choice(folder):
    RECORD.write(CHOICE, 1.0)
    (file,) = folder.glob("*/*.json")
    whole = file.read_bytes()
    for content in (b"", whole[:-9], b"[]", b"7", b"[" * 100_000, whole.replace(b"128", b"129")):
        file.write_bytes(content)
        assert RECORD.read() is None
    generator = random.Random(0)
    for position in range(len(whole)):
        file.write_bytes(whole[:position] + generator.randbytes(1) + whole[position + 1 :])
        assert RECORD.read() in (None, CHOICE)


def test_off_neither_reads_nor_writes(monkeypatch):
    RECORD.write(CHOICE, 1.0)
    with monkeypatch.context() as off:
        off.setenv("TENON_TUNING", "off")
        assert RECORD.read() is None
        RECORD.write({"tile": 8}, 1.0)
    assert RECORD.read() == CHOICE


def test_records_lie_outside_the_cache_and_a_bad_folder_only_warns(folder, monkeypatch):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="TENON_TUNING_DIR"):
        RECORD.write(CHOICE, 1.0)
    monkeypatch.delenv("TENON_TUNING_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert records_folder() == Path("/data/tenon/tuning")


@pytest.mark.parametrize("setting", ["TENON_TUNING", "TENON_TUNING_SECONDS"])
@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_setting_is_named(setting, text, monkeypatch):
    monkeypatch.setenv(setting, text)
    with pytest.raises(TenonError, match=f"{setting} must be"):
        search_seconds()


def test_a_worker_outlives_errors_and_is_replaced_after_a_crash():
    with Worker() as worker:
        first = worker.call(os.getpid)
        with pytest.raises(TenonError, match="ValueError"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(TenonError, match="Abort"):
            worker.call(os.abort)
        last = worker.call(os.getpid)
    assert last != first
    assert not Path(f"/proc/{last}").exists()


def test_the_table_mirrors_the_header():
    header = (Path(__file__).parents[2] / "core/include/tenon/driver.h").read_text()
    entries = re.findall(r"\(\*([a-z_]+)\)\(([^)]*)\)", header)
    declared = [
        (name, 0 if parameters == "void" else parameters.count(",") + 1) for name, parameters in entries
    ]
    mirrored = [(name, len(function._argtypes_)) for name, function in DriverTable._fields_[2:]]
    assert mirrored == declared
