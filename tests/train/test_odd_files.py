"""Files that no program writes, of the kinds that `make fuzz` has found."""

import gzip
import json
import os
import resource
import shutil
import struct
import tarfile

import pytest
from pictures import encoded, fill, listed, noise, tar_of
from support import BUILD, WEIGHTS, halotile


@pytest.mark.parametrize(
    ("shape", "offsets", "message"),
    [
        ([1], [0, 10**20], "1e+20 in its data_offsets"),
        ([1e300], [0, 4], "1e+300 in its shape"),
        ([1.5], [0, 4], "1.5 in its shape"),
        ([1], [-0.5, 4], "-0.5 in its data_offsets"),
        ([-1], [0, 4], "-1 in its shape"),
        ([2**63], [0, 4], f"{2**63} in its shape"),
        ([1], [0, 4, 8], "needs two"),
        ([0, 2**62, 2**62], [0, 0], "too large for any tensor"),
    ],
)
def test_a_tensor_has_whole_sizes_that_fit(tmp_path, unbroken, shape, offsets, message):
    shutil.copytree(unbroken.out / "model", tmp_path / "model")
    table = json.dumps({"odd": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}).encode()
    (tmp_path / WEIGHTS).write_bytes(struct.pack("<Q", len(table)) + table + bytes(4))
    said = halotile("sample", tmp_path / "model", status=1, cwd=tmp_path)
    assert "tensor odd" in said and message in said


@pytest.mark.skipif(BUILD.name in ("asan", "tsan"), reason="a sanitizer maps terabytes")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_short_idx_file_gets_no_memory_for_what_it_claims(tmp_path, pack):
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(pack(struct.pack(">4I", 0x803, 1024, 1024, 1024) + b"abc"))

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))

    assert "is cut short" in halotile("data", path, status=1, preexec_fn=limit_memory)


def test_a_pax_name_ends_at_a_zero_byte_as_any_other_does(tmp_path):
    png = encoded(noise())
    shard = tar_of({"caf\xe9.png": png, "caf\xe9.txt\0.png": b"one"}, tarfile.PAX_FORMAT)
    samples, said = listed(fill(tmp_path, {"a.tar": shard}) / "a.tar", "--dump", tmp_path / "dump")
    assert (samples["caf\xe9"]["caption"], said) == ("one", "")
    assert sorted(os.listdir(tmp_path / "dump")) == [".halotile", "caf\xe9.png"]


def test_short_rows_under_a_vast_header_are_read_in_time(tmp_path):
    header = "file_name," + ",".join(f"c{n}" for n in range(100_000))
    fill(tmp_path, {"a.png": encoded(noise()), "metadata.csv": header + "\na.png" * 100_000})
    assert "both describe" in halotile("data", tmp_path, status=1, timeout=30)


def test_a_vast_json_object_is_refused(work):
    (path := work.folder / "config.json").write_text(json.dumps(dict.fromkeys(range(30_000), 0)))
    assert "over 20000 entries" in work.refusal(model=path)
