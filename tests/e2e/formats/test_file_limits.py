"""A file past one of the limits in docs/formats.md is refused within 256 MiB.

With -s, each test prints the CPU time and the peak memory of the refusal.
"""

import io
import os
import struct
import sys
import zipfile

import pytest
import torch

from support.command import BUILD, execute

MIB = 2**20
INDEX = "model.safetensors.index.json"
EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'

# A child's peak includes that of its parent at the fork, so a small process stands between.
MEASURE = """import os, sys
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))"""


def members(count, value):
    return b"{%b}" % b",".join(
        b'"%d":%b' % (i, value.replace(b"#", b"%d" % i)) for i in range(count)
    )


def header(text):
    return struct.pack("<Q", len(text)) + text


def index(count, file):
    return b'{"weight_map":%b}' % members(count, file)


def zipped(pickle):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle)
    return buffer.getvalue()


def zip_directory(directory):
    return b"PK\3\4" + directory + struct.pack("<4s8xII2x", b"PK\5\6", len(directory), 4)


def zip_entries(count):
    return b"".join(struct.pack("<4s24xH12xI", b"PK\1\2", 8, i) + b"%08d" % i for i in range(count))


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def plain(value):
    return saved(value, _use_new_zipfile_serialization=False)


def nested(depth, keys):
    """With several keys, it stands for far more entries than its pickle holds."""
    value = None
    for _ in range(depth):
        value = dict.fromkeys(keys, value)
    return value


def case(name, content, limit, *marks):
    return pytest.param(name, content, limit, id=f"{name}: {limit}", marks=marks)


LONG = pytest.mark.long
CASES = [
    case("a.safetensors", lambda: header(b"{}" + b" " * 64 * MIB), "64.0 MiB"),
    case("a.safetensors", lambda: header(members(250_001, EMPTY)), "250000 tensors", LONG),
    case("a.safetensors", lambda: header(b'{"%b":%b}' % (b"n" * 1025, EMPTY)), "1024 bytes"),
    case("a.safetensors", lambda: header(b'{"a":{"shape":[1,1,1,1,1,1,1,1,1]}}'), "8 axes"),
    case("a.safetensors", lambda: header(b'{"__metadata__":' + b"[" * MIB), "64 nested"),
    case("a.safetensors", lambda: header(b'{"__metadata__":[' + b"0," * 5 * MIB), "4000000 values"),
    case("a.safetensors", lambda: header(b'{"a":' + b"\n" * 60 * MIB + b"!"), "16.0 MiB"),
    case("config.json", lambda: b"{}" + b" " * 64 * MIB, "64.0 MiB"),
    case("config.json", lambda: b"[" + b"{}," * MIB + b"0]", "1000000 values"),
    case("config.json", lambda: b'{"a":"' + b"x" * 60 * MIB, "16.0 MiB"),
    case("config.json", lambda: b"\xff\xfe" + b"\xe9" * 60 * MIB, "limit of 64.0 MiB", LONG),
    case("tpload.json", lambda: b"[" * 60 * MIB, "64 nested"),
    case(INDEX, lambda: index(1_000_001, b'"model.safetensors"'), "1000000 tensors", LONG),
    case(INDEX, lambda: index(50_001, b'"#"'), "50000 files"),
    case("a.pt", lambda: zipped(b"N" * 65 * MIB), "64 MiB"),
    case("a.pt", lambda: plain(b"x" * 65 * MIB), "64 MiB;", LONG),
    case("a.pt", lambda: zipped(b"]" * 60 * MIB), "1500000 values"),
    case("a.pt", lambda: zipped(b"(" * 60 * MIB), "6000000 steps"),
    case("a.pt", lambda: zipped(b"ca\nb\n" * 100_001 + b"."), "100000 classes"),
    case("a.pt", lambda: zip_directory(bytes(49 * MIB)), "48 MiB"),
    case("a.pt", lambda: zip_directory(zip_entries(250_001)), "250000 zip members", LONG),
    case("a.pt", lambda: saved(nested(17, "a")), "16 nested"),
    case("a.pt", lambda: saved(nested(15, "abcdefgh")), "500000 entries"),
    case("a.pt", lambda: saved(nested(15, ["a" * 60, "b" * 60, "c" * 60])), "32 MiB of names"),
    case(
        "a.pt", lambda: saved(dict.fromkeys(range(250_001), torch.ones(1))), "250000 tensors", LONG
    ),
    case("a.pt", lambda: saved(torch.ones([1] * 9)), "8 axes"),
    case("a.pt", lambda: saved(torch.ones(1).expand(2**22, 2**22)), "expand()"),
    case(".metadata", lambda: b"]" * 193 * MIB, "192 MiB", LONG),
    case(".metadata", lambda: b"]" * 8 * MIB, "2097152 values"),
    case(".metadata", lambda: b"]" * 192 * MIB, "50331648 values", LONG),
    case(".metadata", lambda: b"(" * 192 * MIB, "120000000 steps", LONG),
]


@pytest.mark.parametrize(("name", "content", "limit"), CASES)
def test_file_past_a_limit(tmp_path, name, content, limit):
    (tmp_path / name).write_bytes(content())
    command = [sys.executable, "-S", "-c", MEASURE, BUILD / "tpload", "inspect", tmp_path]
    outcome = execute(command, os.environ, deadline=300)
    (tmp_path / name).unlink()
    outcome.failed(1, name, "limit", limit)
    seconds, mebibytes = map(float, outcome.stdout.split())
    print(f"\n{name}, past {limit}: {seconds:.2f} s, {mebibytes:.0f} MiB")
    assert mebibytes <= 256
