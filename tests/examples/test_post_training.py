"""The parts of examples/post_training that need no model: the loader, recall, the buffer and the loops."""

import collections
import contextlib
import json
import threading
from pathlib import Path

import numpy as np
import pytest

from post_training import labelled, loops, recall
from post_training.buffer import Buffer

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = [('fever, "bad" cough', "flu"), ("fell at the café", "sprain")]
CSV = 'text,label\n"fever, ""bad"" cough",flu\nfell at the café,sprain\n'
RECORDS = [{"id": 1, "label": label, "text": text} for text, label in EXPECTED]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "plain": CSV.encode(),
    "excel": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CSV.replace("\n", "\r").encode(),
    "utf-16 tabs": 'text\tlabel\nfever, "bad" cough\tflu\nfell at the café\tsprain'.encode("utf-16"),
    "semicolons": 'sep=;\n\n Label ;TEXT;\nflu;fever, "bad" cough;\n;;\nsprain ;fell at the café;'.encode(),
    "line break in a cell": CSV.replace("fever, ", "fever,\r\n").encode(),
    "decomposed accent": CSV.replace("é", "e\u0301").encode(),
    "joined files": CSV.replace("fell", "\ufefftext,label\nfell").encode(),
    "jsonl": JSONL.encode(),
    "jsonl from windows": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "jsonl with a comment": f"# Invented\n{JSONL}".encode(),
    "pasted": f"```csv\n{CSV}```\n".encode(),
    "markdown": '|text|label|\n|:---|---|\n| fever, "bad" cough | flu |\n|fell at the café|sprain|'.encode(),
    "debris": CSV.replace("flu", "\x1b[32mflu\x1b[0m\0").replace("sprain", "sp\xadrain\u200e").encode(),
    "half an emoji": JSONL.replace("cough", "cough\\ud83d").encode(),
    "json array": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
        return labelled.load(tmp_path / "data", **options)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_files_load_alike(load, form):
    assert load(SAVED[form]) == EXPECTED


def test_columns_and_encoding_can_be_named(load):
    content = CSV.replace("text,label", "Note,ICD code").encode("cp1252")
    assert load(content, text_column="note", label_column="icd_code", encoding="cp1252") == EXPECTED


def test_labels_merge_by_case_and_numbers_stay_as_written(load):
    assert [label for _, label in load("text,label\na,FLU.\nb,flu\nc,flu \nd,NA")] == ["flu"] * 3 + ["NA"]
    content = '{"text": "a", "label": 250.0}{"text": "b", "label": 250.00}{"text": "c", "label": false}'
    assert [label for _, label in load(content)] == ["250.0", "250.00", "false"]


def test_labels_merge_whether_or_not_their_punctuation_was_autocorrected(load):
    content = "text,label\na,Crohn's - mild\nb,Crohn\u2019s \u2013 mild\nc,flu"
    assert [label for _, label in load(content)] == ["Crohn's - mild"] * 2 + ["flu"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (b"PK\x03\x04\xff", "workbook"),
        ("note,diagnosis\na,b", "--text-column.*'note,diagnosis'"),
        ("text,label,Label\na,b,c", "'label' twice"),
        ("text,label\na,b", "two different labels"),
        (CSV + "fever, cough,flu\n", "line 4 has more cells"),
        (CSV + '"fever,flu\ncough,flu\n', "line 4 has a stray quote"),
        (CSV + "fever,\n", "line 4 has no label"),
        (CSV.encode("cp1252"), "--encoding"),
        (JSONL + '{"text": "a", "label": ["b", "c"]}', "line 3 has .* as its label"),
        (JSONL + '{"text": null, "label": "b"}', "line 3 has no text"),
        (JSONL + '{"text": "a", "lab', "line 3 is not valid JSON"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(load, content, message):
    with pytest.raises(labelled.BadFile, match=message):
        load(content)


def test_the_shipped_notes_load_and_say_that_they_are_invented():
    path = EXAMPLES / "post_training" / "invented_notes.csv"
    assert path.read_text().startswith("# Invented")
    assert len(labelled.load(path)) == 300


def test_no_copy_of_a_held_out_text_is_trained_on():
    rows = [*((str(n), "common") for n in range(9)), ("x", "rare"), ("y", "rare"), ("z", "lone")]
    training, held_out = recall.split(
        [labelled.Example(*row) for row in rows * 2], 3, np.random.default_rng(0)
    )
    assert collections.Counter(label for _, label in held_out) == {"common": 3, "rare": 1}
    assert len(training) == 2 * (len(rows) - 4) and not set(training) & set(held_out)


def test_a_collapse_shows_although_accuracy_rises(capsys):
    held_out = [labelled.Example("", label) for label in "aabbcc"]
    accuracy = recall.report(collections.Counter(a=90, b=6, c=4, d=1), held_out, "abbbaa", "aaabbb")
    assert accuracy == pytest.approx([0.51, 0.93])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:7]] == [
        "a 90 2 0.50 1.00",
        "b 6 2 1.00 0.50 COLLAPSED, taken for a",
        "c 4 2 0.00 0.00 never found, taken for b",
        "d 1 0 too few texts to measure",
        "Mean of the labels 0.50 0.50",
    ]


def test_the_buffer_drops_only_what_is_past_the_limit():
    buffer = Buffer(capacity=4, max_staleness=2)
    for version in (2, 3, 1, 5):
        assert buffer.reserve()
        buffer.put(f"by {version}", version)
    assert buffer.take(2, version=5) == ["by 3", "by 5"]
    assert buffer.dropped == 2
    with pytest.raises(RuntimeError, match="reserved"):
        buffer.put("unannounced", 5)


def test_a_full_buffer_holds_the_producer_back():
    buffer, answers = Buffer(capacity=1, max_staleness=0), []
    buffer.reserve()
    producer = threading.Thread(target=lambda: answers.append(buffer.reserve()), daemon=True)
    producer.start()
    producer.join(0.1)  # a correct buffer passes however long this takes
    buffer.close()
    producer.join()
    assert answers == [False]


def test_a_slow_episode_does_not_hold_up_the_asynchronous_loop():
    release = threading.Event()

    def judge(episode, sampled):
        if episode == 0:
            release.wait(60)
        return sampled

    batches = loops.asynchronous(lambda episode: episode, judge, 3, Buffer(2, 9), lambda _: 0)
    with contextlib.closing(batches):
        assert [next(batches), next(batches)] == [[1, 2, 3], [4, 5, 6]]
        release.set()


@pytest.mark.parametrize("limit", [0, 2])
def test_the_asynchronous_loop_keeps_to_the_limit_on_staleness(limit):
    version = 0
    batches = loops.asynchronous(lambda _: version, lambda _, made_by: made_by, 2, Buffer(9, limit), int)
    with contextlib.closing(batches):
        while version < 20:
            assert version - min(next(batches)) <= limit
            version += 1


@pytest.mark.parametrize(("roll_out", "judge"), [(lambda _: 1 / 0, max), (int, lambda *_: 1 / 0)])
def test_a_failure_in_another_thread_reaches_the_trainer(roll_out, judge):
    with pytest.raises(ZeroDivisionError):
        next(loops.asynchronous(roll_out, judge, 2, Buffer(4, 1), int))
