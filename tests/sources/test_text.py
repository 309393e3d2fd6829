import json
import tracemalloc

import pytest
import transformers

from kvq_plugin.sources import text

PROSE = "Première ligne.\nSecond line, 你好.\n\nA third."
RECORDS = [
    {"prompt": "one"},
    {"Text": "two"},
    {"messages": [{"role": "User", "content": [{"type": "text", "text": "three"}]}]},
]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


def read(tokenizer, path, contents, length=64):
    path.write_bytes(contents)
    return list(text.sequences(path, tokenizer, length))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_reads_the_same_however_it_was_saved(tokenizer, tmp_path, encoding, newline):
    def saved(contents):
        return f"\n{contents}\n\n".replace("\n", newline).encode(encoding)

    assert read(tokenizer, tmp_path / "a.txt", saved(PROSE)) == [tokenizer(PROSE).input_ids]
    expected = tokenizer(["one", "two", "User: three"]).input_ids
    for name in ("a.JSONL", "unnamed"):
        assert (
            read(tokenizer, tmp_path / name, saved("\n\n".join(map(json.dumps, RECORDS))))
            == expected
        )


@pytest.mark.parametrize(
    "contents", ["many words " * 5000 + "end", "字" * 40_000], ids=["words", "unspaced"]
)
def test_long_text_is_cut_into_whole_sequences_and_nothing_is_lost(tokenizer, tmp_path, contents):
    sequences = read(tokenizer, tmp_path / "a.txt", contents.encode(), length=1000)
    assert {len(sequence) for sequence in sequences[:-1]} == {1000}
    assert [token for one in sequences for token in one] == tokenizer(contents).input_ids


def test_ten_times_the_text_takes_no_more_memory(tokenizer, tmp_path):
    peaks = []
    for repeats in (5_000, 50_000):
        (tmp_path / "a.txt").write_text("some more words " * repeats)
        tracemalloc.start()
        assert sum(map(len, text.sequences(tmp_path / "a.txt", tokenizer, 512))) == 16 * repeats - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b'{"prompt": "a"}\n{"prompt": ', "line 2 is not valid JSON"),
        (b'\n{"question": "a"}', 'line 2 needs "prompt"'),
        (b'{"prompt": ' + b"[" * 99, "line 1 nests deeper"),
        (b'{"prompt": "' + b"a" * 2**22 + b'"}', "line 1 is longer than the limit"),
        (b"caf\xe9 au lait", "is not UTF-8"),
        (b"text\0\0\0binary", "is not a text file"),
        (b" \n\n", "holds no text"),
    ],
    ids=range(7),
)
def test_bad_text_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "input").write_bytes(contents)
    with pytest.raises(ValueError, match=f"input: {cause}"):
        text.check(tmp_path / "input")
