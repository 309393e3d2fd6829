"""Every container gives the same records, whatever its name, in memory that does not grow."""

import gzip
import hashlib
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from kvq_plugin.sources import text
from kvq_plugin.sources.data import data_file, json_stream

CHAT = [{"role": "user", "content": 'Say "é"\n'}, {"role": "assistant", "content": "é"}]
RECORDS = [
    {"messages": CHAT, "tools": [{"name": "go", "parameters": {"Zone": 0.5}}]},
    {"messages": CHAT, "tools": [{"name": "stop", "parameters": {"At": 3}}]},
]


def as_lines(records):
    return "".join(json.dumps(one) + "\n" for one in records).encode()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


CONTAINERS = {
    "lines": as_lines,
    "gzipped lines": lambda records: gzip.compress(as_lines(records)),
    "array": lambda records: json.dumps(records).encode(),
    "gzipped array": lambda records: gzip.compress(json.dumps(records).encode()),
    "indented array": lambda records: json.dumps(records, indent=2).encode("utf-16"),
    "array of lines": lambda records: (
        b"[" + as_lines(records).strip().replace(b"\n", b",\n") + b"]"
    ),
    "indented objects": lambda records: "\r\n".join(
        json.dumps(one, indent=1) for one in records
    ).encode("utf-8-sig"),
    "parquet": as_parquet,
}


def read(path, contents):
    path.write_bytes(contents)
    return [getattr(item, "value", item) for item in data_file.read(path, lambda _: None)]


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_gives_its_records_under_any_name(tmp_path, container):
    for name in ("data.txt", "data.jsonl", "data.json.gz"):
        found = read(tmp_path / name, CONTAINERS[container](RECORDS))
        assert json.dumps(found) == json.dumps(RECORDS)


@pytest.mark.parametrize(
    ("contents", "records"),
    [
        (json.dumps(CHAT, indent=2), [CHAT]),
        (json.dumps(CHAT) + "\n" + json.dumps(CHAT), [CHAT, CHAT]),
        ('["a", "b"]', ["a", "b"]),
        ('\ufeff[\n"a"\n]\n' * 2, ["a", "a"]),
        ("[[1, 2],\n[3]\n]", [[1, 2], [3]]),
        (json.dumps(["a" * 50_000] * 2), ["a" * 50_000] * 2),
    ],
    ids=range(6),
)
def test_an_array_is_one_record_or_many_by_what_it_holds(tmp_path, contents, records):
    assert read(tmp_path / "data", contents.encode()) == records


def test_an_array_is_read_the_same_wherever_a_read_ends(monkeypatch):
    records = [{"text": 'é"😀' * 3, "score": -1.5e-30, "ok": True}, 12345.678e9, "b", None] * 2
    for size in range(1, 120):
        monkeypatch.setattr(json_stream, "_READ_CHARACTERS", size)
        assert list(json_stream.values(io.StringIO(json.dumps(records)))) == records


@pytest.mark.parametrize("number", [float("nan"), -float("inf"), 2**64 - 1, -(2**127)])
def test_a_wild_number_is_a_missing_value_in_an_array_and_stays_in_text(monkeypatch, number):
    text = json.dumps({"input": number})
    for size in range(1, 60):
        monkeypatch.setattr(json_stream, "_READ_CHARACTERS", size)
        file = io.StringIO(json.dumps([{"input": number, "text": text}] * 2))
        assert list(json_stream.values(file)) == [{"input": None, "text": text}] * 2


@pytest.mark.parametrize(
    "prose",
    [
        "[1] Smith, J. Ferries.\n[2] Jones, K. Piers.",
        "[INFO] The ferry left.",
        '["Hello," she said.]',
        "[Chorus",
        "{{Infobox ship}}\nThe ferry",
        '{"ok": true} is what the server returns.',
        "[ ] buy pears\n[x] tune the piano",
        "PAR1 is a receptor.",
    ],
)
def test_prose_that_starts_like_data_stays_prose(tmp_path, prose):
    for contents in (prose.encode(), gzip.compress(prose.encode())):
        assert "".join(read(tmp_path / "data", contents)) == prose


def test_the_digest_is_of_the_text_without_its_spaces(tmp_path):
    expected = hashlib.sha256(b'[{"text":"ab"}]').hexdigest()
    for contents in (b'[{"text": "a b"}]\r\n', gzip.compress(b'[\n {"text": "a b"}\n]')):
        (tmp_path / "data").write_bytes(contents)
        assert text.digest(tmp_path / "data") == expected
    digests = set()
    for records in (RECORDS, RECORDS[:1]):
        (tmp_path / "data").write_bytes(as_parquet(records))
        digests.add(text.digest(tmp_path / "data"))
    assert len(digests) == 2


@pytest.mark.parametrize("container", ["gzipped lines", "array", "parquet"])
def test_a_longer_file_takes_no_more_memory(tmp_path, container):
    peaks = []
    for count in (1, 600, 2400):  # The first reading imports the parser.
        records = [{"text": f"{index} " * 2500, f"note {index}": "a"} for index in range(count)]
        records = [{"text": one["text"]} for one in records] if container == "parquet" else records
        (tmp_path / "data").write_bytes(CONTAINERS[container](records))
        tracemalloc.start()
        text.check(tmp_path / "data")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b'[{"text": "a"}, {"text": "b"', "record 2 is not valid JSON"),
        (b'[{"text": "a"}, {"text": b}]', "record 2 is not valid JSON"),
        (b'[{"text": "a"}, ', "record 2 is not valid JSON: the file ends inside its array"),
        (b'[{"text": "a"} {"text": "b"}]', "record 2 is not valid JSON: a comma is missing"),
        (b"[{'text': 'a'}]", "record 1 is not valid JSON"),
        (b'[{"text": "a"}, {"id": ' + b"1" * 5000 + b"}]", "record 2 "),
        (b'[{"text": "a"},\n' + b"[" * 10**6, "record 2 nests deeper than the limit of 32"),
        (gzip.compress(b'[{"text": "' + b"a" * 2**24), "record 1 is longer than the limit"),
        (b'[{"question": "a"}]', 'record 1 needs "prompt".*, and has "question"'),
        (b"[]", "holds no text"),
        (gzip.compress(as_lines(RECORDS))[:-9], "is a damaged gzip file"),
        (as_parquet(RECORDS)[:-9], "row 1 cannot be read as Parquet"),
        (as_parquet([{"text": "a" * 2**24 + "a"}]), "row 1 is larger than the limit of 16 MiB"),
        (gzip.compress(as_parquet(RECORDS)), "is gzipped Parquet"),
        (b"\x28\xb5\x2f\xfd", "is compressed with Zstandard"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "input").write_bytes(contents)
    with pytest.raises(ValueError, match=f"input: {cause}"):
        text.check(tmp_path / "input")


@pytest.mark.parametrize("first_line", ["```json", "// exported on Monday"])
def test_records_after_a_stray_line_are_not_taken_for_prose(tmp_path, first_line):
    (tmp_path / "a.json").write_text(f'{first_line}\n[{{"text": "a"}}]')
    with pytest.raises(ValueError, match="line 1 is not valid JSON"):
        text.check(tmp_path / "a.json")
