"""Archives, the limits on what a file may unpack to, and the one JSON scanner."""

import gzip
import io
import json
import struct
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cope_data import InputError, read_episodes
from cope_data.logs import read_report
from cope_data.logs.containers import csv_text, json_text, limits
from cope_data.logs.containers.opening import FileLog
from tests.logs import record, write_log


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(limits, "_FREE_MB", 1)


def write_eval(path, members, zstd=False):
    """zipfile cannot write Zstandard, so such members are stored, and then marked as what they are."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if zstd else zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            halves = content[:5], content[5:]  # a large member is written in several frames
            packed = b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves)
            archive.writestr(name, packed if zstd else content)
    if zstd:
        data = bytearray(path.read_bytes())
        at = -1
        for content in members.values():
            at = data.index(b"PK\x01\x02", at + 1)
            struct.pack_into("<H", data, at + 10, 93)
            struct.pack_into("<I", data, at + 24, len(content))
        path.write_bytes(data)
    return path


@pytest.mark.parametrize("zstd", [False, True])
@pytest.mark.parametrize("header", ["header.json", "_journal/start.json"])
def test_inspects_zip_gives_each_sample_with_the_header(header, zstd, tmp_path):
    members = {header: b'{"eval": {"task": "t"}}', "summaries.json": b"[]", "samples/1.json": b'{"id": 1}'}
    log = write_eval(tmp_path / "a.eval", members | {"samples/2.json": b'{"id": '}, zstd)
    whole, torn = FileLog(log).records()
    assert whole.value == {"eval": {"task": "t"}, "samples": [{"id": 1}]}
    assert torn.place == "samples/2.json" and "broken JSON" in torn.value.cause
    log.write_bytes(log.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged or cut short"):
        list(read_episodes(log))


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"[", b"{},"),
        (b'{"episodes": [', b"{},"),
        (b"success,kind\n1,", b"a"),
        (b'{"success": true, "note": "', b"a"),
        (b'{"success": true}', b"\n"),
        (b"", b'{"success": true}\n'),
    ],
)
def test_a_gzip_that_unpacks_too_far_is_refused_even_with_skip_bad(
    start, repeated, tmp_path, small_allowance
):
    (tmp_path / "log.gz").write_bytes(gzip.compress(start + repeated * ((8 << 20) // len(repeated))))
    with pytest.raises(InputError, match=r"log\.gz unpacks to more than the limit of 1 MB plus 400 times"):
        next(read_episodes(tmp_path, skip_bad=True))


@pytest.mark.parametrize("zstd", [False, True])
def test_a_zip_that_unpacks_too_far_is_refused(zstd, tmp_path, small_allowance):
    log = write_eval(tmp_path / "a.eval", {"header.json": b"{}", "samples/1.json": b" " * (8 << 20)}, zstd)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        next(read_episodes(log))


ONE_TEXT = pa.DictionaryArray.from_arrays(np.zeros(1000, "int32"), ["a" * 100_000])


@pytest.mark.parametrize(
    "column",
    [
        np.ones(1_000_000, bool),
        ONE_TEXT,
        pa.ListArray.from_arrays([0, 1000], pa.StructArray.from_arrays([ONE_TEXT], ["content"])),
    ],
    ids=["rows", "repeated text", "nested"],
)
def test_parquet_that_unpacks_too_far_is_refused(column, tmp_path, small_allowance):
    pq.write_table(pa.table({"success": column}), tmp_path / "log", compression="zstd", store_schema=False)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        next(read_episodes(tmp_path / "log"))


def test_real_logs_are_within_the_limit_with_no_allowance(test_data, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_FREE_MB", 0)
    monkeypatch.setattr(limits, "_MAX_EXPANSION", 100)
    for log in [*test_data.glob("logs/tau*/*"), *test_data.glob("logs/*/*.jsonl")]:
        (tmp_path / "log.gz").write_bytes(gzip.compress(log.read_bytes(), 6))
        assert FileLog(tmp_path / "log.gz").digest == FileLog(log).digest


@pytest.mark.parametrize("cell", ["a" * (1 << 20), '"' + "a\n" * (1 << 19) + '"'], ids=["a line", "lines"])
def test_a_csv_row_has_a_limit_and_the_file_none(cell, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "MAX_CSV_ROW_MB", 1)
    (tmp_path / "log").write_text("success,note\n" + f"1,{'a' * 500_000}\n" * 3 + f"1,{cell}\n")
    with pytest.raises(InputError, match="line 5: the row is over the limit of 1 MB"):
        list(read_episodes(tmp_path / "log"))


def test_a_record_of_too_many_values_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_RECORD_VALUES", 100_000)
    with pytest.raises(InputError, match="line 2: the record holds more than the limit of 100,000 values"):
        list(read_episodes(write_log(tmp_path / "log", [record(), record(note=[{}] * 600_000)])))


def test_an_emoji_does_not_multiply_the_memory_that_a_refusal_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_RECORD_MB", 20)
    log = tmp_path / "log"
    log.write_text('{"reward": NaN, "note": "😀' + "a" * (23 << 20) + '"}\n{"success": false}', "utf-8")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 1: the record is longer than the limit of 20 MB"):
            list(read_episodes(log))
        assert tracemalloc.get_traced_memory()[1] < 62 << 20
    finally:
        tracemalloc.stop()
    assert [episode.success for episode in read_episodes(log, skip_bad=True)] == [False]


def test_skip_bad_has_a_limit(monkeypatch):
    monkeypatch.setattr(read_report, "MAX_SKIPPED", 2)
    log = [record(), *[record(success="perhaps")] * 3]
    assert len(list(read_episodes(log[:3], skip_bad=True))) == 1
    with pytest.raises(InputError, match=r"item 4: .* limit of 2 records for --skip-bad"):
        list(read_episodes(log, skip_bad=True))


def test_a_byte_that_is_no_text_is_placed_and_a_torn_last_character_skipped(tmp_path):
    lines = write_log(log := tmp_path / "log", [record()] * 2000).read_bytes()
    log.write_bytes(lines + '{"kind": "é'.encode()[:-1])
    assert len(list(read_episodes(log, skip_bad=True))) == 2000
    log.write_bytes(gzip.compress(lines + b'{"kind": "caf\xe9"}\n' + lines))
    with pytest.raises(InputError, match=r"line 2001: the bytes after .*caf.* are not UTF-8"):
        list(read_episodes(log, skip_bad=True))


@pytest.mark.parametrize("chunk", [16, 23, 64])
@pytest.mark.parametrize("indent", [None, 1])
def test_values_are_read_whole_wherever_the_text_in_hand_ends(indent, chunk, monkeypatch):
    monkeypatch.setattr(json_text, "_CHUNK", chunk)
    entries = {
        f"é{n}": {"a": [n * 1.5] * (n % 30), "b": "😀" * (n % 7), "c": float("inf")} for n in range(200)
    }
    text = json.dumps(entries, indent=indent)
    assert dict(json_text.json_entries(io.StringIO(text), "{}")) == entries
    array = io.StringIO(json.dumps(list(entries.values()), indent=indent))
    assert [found.value for found in json_text.json_records(None, array)] == list(entries.values())
