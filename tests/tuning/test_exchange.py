"""Exports and imports of tuning records."""

import json
import random
from pathlib import Path

import pytest

from jax_tenon import TenonError
from jax_tenon.tools.autotune.exchange import export_records, import_records
from jax_tenon.tools.cli.main import main
from jax_tenon.tuning import Record, Trial

FIRST = Record("tenon_cpu", {"kernel": "abc"}, "cpu", "isa=avx2")
SECOND = Record("../../library 2", {"rows": 5}, "Card", "")
TRIALS = [Trial({}, 2.0), Trial({"tile": 8}, 1.0), Trial({"tile": 9}, None, "crashed", "Bus error")]
VERSION_1 = Path(__file__).with_name("version1.json")


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    monkeypatch.delenv("TENON_TUNING", raising=False)
    return lambda name: monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / name))


@pytest.fixture
def export(move_to, tmp_path):
    move_to("there")
    for trial in TRIALS:
        FIRST.add(trial)
    FIRST.write({"tile": 8}, 1.0)
    SECOND.add(TRIALS[2])
    assert main(["tune", "--export", str(tmp_path / "export.json")]) == 0
    move_to("here")
    return tmp_path / "export.json"


@pytest.mark.parametrize("is_old", [False, True])
def test_all_arrives_and_only_once(export, is_old, tmp_path):
    for _ in range(2):
        assert main(["tune", "--import", str(VERSION_1 if is_old else export)]) == 0
        assert (FIRST.read(), FIRST.trials()) == ({"tile": 8}, TRIALS)
        assert (SECOND.read(), SECOND.trials()) == (None, TRIALS[2:])
    assert len(list(tmp_path.glob("here/*/*"))) == 4


@pytest.mark.parametrize(("seconds", "tile"), [(0.5, 4), (1.5, 8)])
def test_the_faster_winner_stays(export, seconds, tile):
    FIRST.add(Trial({"tile": 4}, seconds))
    FIRST.write({"tile": 4}, seconds)
    import_records(export)
    assert (FIRST.read(), len(FIRST.trials())) == ({"tile": tile}, 4)


def test_a_winner_that_has_failed_on_either_machine_is_dropped(export):
    FIRST.add(Trial({"tile": 8}, None, "wrong", "by far"))
    FIRST.write({"tile": 9}, 5.0)
    assert import_records(export).winners == 0
    assert FIRST.read() is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_again_opens(export, encoding):
    export.write_text(export.read_text(), encoding, newline="\r\n")
    assert import_records(export).records == 2


def test_a_damaged_file_is_refused_whole(export, tmp_path):
    whole, generator = export.read_bytes(), random.Random(0)
    newer = json.dumps(json.loads(whole) | {"format": 2}).encode()
    faults = {whole[:-40]: "cut short", b"[]": "not written by", newer: "format 2"}
    for content, cause in (faults | {whole.replace(b'"tile": 8', b'"tile": 7'): "is damaged"}).items():
        export.write_bytes(content)
        with pytest.raises(TenonError, match=cause):
            import_records(export)
    assert not (tmp_path / "here").exists()
    for position in generator.sample(range(len(whole)), 200):
        export.write_bytes(whole[:position] + generator.randbytes(1) + whole[position + 1 :])
        assert main(["tune", "--import", str(export)]) in (0, 2)
        assert FIRST.read() in (None, {"tile": 8})


def test_an_export_overwrites_only_an_export(export, tmp_path):
    export_records(export)
    (script := tmp_path / "train.py").write_text("import jax")
    with pytest.raises(TenonError, match="left alone"):
        export_records(script)
    assert script.read_text() == "import jax"


def test_a_line_that_a_kill_cut_short_costs_one_trial(move_to, tmp_path):
    move_to("here")
    for trial in TRIALS[:2]:
        FIRST.add(trial)
    (file,) = tmp_path.glob("here/*/*.trials")
    file.write_bytes(file.read_bytes()[:-5])
    FIRST.add(TRIALS[2])
    assert FIRST.trials() == [TRIALS[0], TRIALS[2]]
