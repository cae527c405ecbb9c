"""The reader of PyTorch's files, on files that PyTorch wrote and on corrupt and malicious ones."""

import argparse
import contextlib
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_core import InputError
from gan_core.checkpoint.pytorch_reader import (
    Tensor,
    is_torch_file,
    read_state_dict,
    read_torch_file,
)
from gan_core.checkpoint.pytorch_writer import TensorView
from tests.support.images import FIXTURES
from tests.support.torch_writer import CallOnUnpickle, save_as_float32, write_zip

TORCH_FIXTURES = FIXTURES / "torch"
with zipfile.ZipFile(TORCH_FIXTURES / "values_zip.pt") as archive:
    PICKLE = archive.read("values_zip/data.pkl")
    STORAGES = [archive.read(name) for name in archive.namelist() if "/data/" in name]


@pytest.fixture(scope="module")
def temporary_file(tmp_path_factory):
    return tmp_path_factory.mktemp("torch") / "fuzzed.pt"


def read_tensors(contents):
    """Yield the values of every tensor in `contents`, which may contain reference cycles."""
    stack, seen = [contents], set()
    while stack:
        value = stack.pop()
        if isinstance(value, Tensor):
            yield np.asarray(value)
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            stack.extend(value.values() if isinstance(value, dict) else value)


@pytest.mark.parametrize("container", ["zip", "legacy", "protocol4"])
def test_read_torch_file_reads_values_saved_by_pytorch(container):
    actual, grid = (
        read_torch_file(TORCH_FIXTURES / f"values_{container}.pt"),
        np.arange(24).reshape(2, 3, 4),
    )
    expected = {
        "whole": grid,
        "transposed": grid.transpose(2, 0, 1),
        "sliced": grid[1, ::2, 1:],
        "expanded": np.tile(grid[0, 1], (3, 1)),
        "scalar": grid[1, 2, 3],
        "empty": grid[:, :0],
        "parameter": np.ones(2),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(np.asarray(actual[name]), np.float32(values), strict=True)
    assert len(actual["kinds"]) == 9
    for kind, tensor in actual["kinds"].items():
        assert np.asarray(tensor).dtype.name == kind
        assert np.asarray(tensor, float).tolist() == [0, 1, 1 if kind == "bool" else 2]
    assert np.asarray(actual["adam"]["state"][0]["exp_avg_sq"]).tolist() == [[2**2 / 4, 4**2 / 4]]
    assert actual["args"] == {"size": 64, "name": "café", "range": [0.25, 1], "device": "cpu"}
    assert actual["plain"] == (None, True, -7, 2**40, np.inf, (2, 3)) and actual["best"] == 31.5


def test_read_state_dict_reads_every_tensor_encoding_from_before_0_4():
    state, grid = (
        read_state_dict(TORCH_FIXTURES / "values_python2.pt"),
        np.arange(24).reshape(2, 3, 4),
    )
    expected = {
        "rebuild_tensor": grid,
        "tensor_class": grid.transpose(2, 0, 1),
        "cuda_tensor_class": grid[1],
        "storage_view": grid[1, 1:, 1:],
        "variable": grid[0, 0],
        "parameter": grid[0, 1],
        "tied_parameter": grid[0, 1],
        "parameter_0_4": grid[1, 2, 3],
        "empty": np.zeros(0),
    }
    assert list(state) == [*expected, "long"]
    for name, values in expected.items():
        assert state[name].shape == values.shape
        np.testing.assert_array_equal(np.asarray(state[name]), np.float32(values), strict=True)
    np.testing.assert_array_equal(np.asarray(state["long"]), np.int64([-1, 2**40]), strict=True)


def test_read_torch_file_reads_python_2_values():
    contents = read_torch_file(TORCH_FIXTURES / "values_python2.pt")
    assert contents["optimizer_state"] == {140_000_000_000_000: {"step": 3}}
    assert contents["args"] == {"arch": "drn_d_105", "name": "café"}


@pytest.mark.parametrize(
    ("view_range", "message"),
    [
        ((13, 12), "a view reaches outside storage 100"),
        ((12, 11), "a tensor reaches outside its storage"),
    ],
)
def test_read_torch_file_checks_storage_view_bounds(temporary_file, view_range, message):
    original, replacement = (b"K%cK%c" % pair for pair in ((12, 12), view_range))
    data = (TORCH_FIXTURES / "values_python2.pt").read_bytes()
    assert data.count(original) == 1
    temporary_file.write_bytes(data.replace(original, replacement))
    with pytest.raises(InputError, match=message):
        read_torch_file(temporary_file)


def test_read_torch_file_takes_linear_time_on_repeated_ordered_dict_pairs(temporary_file):
    count = 1000
    pairs = b"".join(b"M" + key.to_bytes(2, "little") + b"N\x86" for key in range(count))
    memoized = b"ccollections\nOrderedDict\nq\x00](" + pairs + b"e\x85q\x01"
    write_zip(temporary_file, b"\x80\x02(" + memoized + b"h\x00h\x01R" * count + b"t.")
    assert sum(map(len, read_torch_file(temporary_file)[2:])) == count


@pytest.mark.parametrize("modified_time", [0, 0.5], ids=["plain header", "pax header"])
def test_read_torch_file_explains_how_to_convert_tar_container(temporary_file, modified_time):
    with tarfile.open(temporary_file, "w", format=tarfile.PAX_FORMAT) as container:
        member = tarfile.TarInfo("sys_info")
        member.mtime = modified_time
        container.addfile(member)
    assert is_torch_file(temporary_file)
    with pytest.raises(InputError, match=r"tar container.*torch\.save"):
        read_torch_file(temporary_file)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_read_torch_file_rejects_disallowed_global_without_calling_it(
    tmp_path, container, protocol
):
    path, marker = tmp_path / "a.pt", tmp_path / "made"
    for payload, name in [
        (CallOnUnpickle(os.mkdir, str(marker)), "posix.mkdir"),
        (CallOnUnpickle(eval, f"open({str(marker)!r}, 'w')"), "eval"),
        (argparse.ArgumentParser, "argparse.ArgumentParser"),  # Its module has an allowed name.
        (np.zeros(2), "_reconstruct"),
    ]:
        pickled = pickle.dumps({"args": payload}, protocol)
        if container == "zip":
            write_zip(path, pickled)
        else:
            path.write_bytes(pickled)
        with pytest.raises(InputError, match=rf"a\.pt is refused: its pickle names .*{name}"):
            read_torch_file(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ((0, (7,), (1,)), "outside its storage"),
        ((1, (2, 3), (3, 1)), "outside its storage"),
        ((0, (2, 2), (5, 1)), "outside its storage"),
        ((6, (), ()), "outside its storage"),
        ((-1, (2,), (1,)), "impossible sizes"),
        ((3, (2,), (-1,)), "impossible sizes"),
        ((0, (2,), (2**64,)), "impossible sizes"),
        ((0, (2, 3), (1,)), "impossible sizes"),
        ((0, (10**6, 10**6), (0, 0)), "16 times the size of the file"),
    ],
)
def test_read_torch_file_checks_tensor_bounds(tmp_path, view, message):
    with pytest.raises(InputError, match=rf"a\.pt is refused: .*{message}"):
        read_torch_file(
            save_as_float32(TensorView(np.arange(6, dtype="f4"), *view), tmp_path / "a.pt")
        )


@given(st.integers(0, 12), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), max_size=3))
def test_read_torch_file_reads_or_rejects_any_strided_view(temporary_file, offset, axes):
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    indices = [offset + sum(map(int.__mul__, index, strides)) for index in np.ndindex(shape)]
    path = save_as_float32(
        TensorView(np.arange(20, dtype="f4"), offset, shape, strides), temporary_file
    )
    if max(indices) < 20:
        assert np.asarray(read_torch_file(path)).ravel().tolist() == indices
    else:
        with pytest.raises(InputError, match="outside its storage"):
            read_torch_file(path)


@pytest.mark.parametrize("container", ["zip", "legacy", "python2"])
def test_read_torch_file_rejects_truncated_file_before_reading_tensors(temporary_file, container):
    original = (TORCH_FIXTURES / f"values_{container}.pt").read_bytes()
    for length in [*range(0, len(original), 13), len(original) - 1]:
        temporary_file.write_bytes(original[:length])
        with pytest.raises(InputError, match=r"fuzzed\.pt .*truncated"):
            read_torch_file(temporary_file)


def test_read_torch_file_rejects_truncated_or_modified_storage(temporary_file):
    with pytest.raises(InputError, match="storage 0 does not have its declared length"):
        read_torch_file(write_zip(temporary_file, PICKLE, [STORAGES[0][:-4], *STORAGES[1:]]))
    original = (TORCH_FIXTURES / "values_zip.pt").read_bytes()
    temporary_file.write_bytes(original.replace(STORAGES[0], STORAGES[0][::-1]))
    with pytest.raises(InputError, match=r"corrupt.*CRC"):
        np.asarray(read_torch_file(temporary_file)["whole"])


@pytest.mark.parametrize(
    "body",
    [
        b"\x8e" + (2**40).to_bytes(8, "little"),  # A terabyte of bytes.
        b"X\xff\xff\xff\x7f",
        b"})" + b"\x85" * 300_000 + b"Ns",  # Hashing this key would overflow the C stack.
        b"})q\x00" + b"h\x00\x86q\x00" * 200 + b"Ns",  # Hashing this key would never finish.
        b"ctorch\nFloatStorage\nJ\xff\xff\xff\x7f\x85R",
        b"ctorch\nFloatTensor\nJ\xff\xff\xff\x7f\x85R",
        b"ccollections\nOrderedDict\n])q\x00" + b"h\x00\x86q\x00" * 200 + b"N\x86a\x85R",
        b"cargparse\nNamespace\nN}\x86b)\x82\x01",
    ],
    ids=[
        "bytes",
        "text",
        "deep key",
        "wide key",
        "storage call",
        "tensor call",
        "wide key in pairs",
        "extension",
    ],
)
def test_read_torch_file_rejects_pickle_bomb_in_bounded_memory(temporary_file, body):
    temporary_file.write_bytes(b"\x80\x02" + body + b".")
    tracemalloc.start()
    with pytest.raises(InputError, match=r"fuzzed\.pt is"):
        read_torch_file(temporary_file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e7


def test_read_torch_file_accepts_large_memo_index(temporary_file):
    assert read_torch_file(write_zip(temporary_file, b"\x80\x02K\x07r\xff\xff\xff\x7f.")) == 7


EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4
)


@pytest.mark.parametrize("target", ["legacy", "python2", "zip", "pickle"])
@settings(max_examples=500)
@given(edits=EDITS)
def test_read_torch_file_raises_only_input_error_on_mutated_file(temporary_file, target, edits):
    data = bytearray(
        PICKLE if target == "pickle" else (TORCH_FIXTURES / f"values_{target}.pt").read_bytes()
    )
    for position, removed, added in edits:
        start = int(position * len(data))
        data[start : start + removed] = added
    if target == "pickle":
        write_zip(temporary_file, bytes(data), STORAGES)
    else:
        temporary_file.write_bytes(data)
    with contextlib.suppress(InputError):
        assert (
            sum(tensor.nbytes for tensor in read_tensors(read_torch_file(temporary_file))) < 2**29
        )
