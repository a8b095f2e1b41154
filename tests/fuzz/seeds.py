"""Writes the first inputs and the dictionary of each fuzz target: seeds.py FOLDER."""

import gzip
import io
import json
import math
import struct
import sys
import tarfile
from pathlib import Path


def safetensors():
    for tensors in (
        {},
        {"a": ("F16", [1], b"\xff\x7b"), "b": ("BF16", [1], b"\x7f\x7f")},  # the largest finite
        {"a": ("F32", [2], struct.pack("<2f", 1, math.inf))},
        {"a": ("F16", [1, 2], b"\0\x3c\x01\xfc"), "b": ("BF16", [], b"\x80\x3f")},
        {"a": ("F32", [0, 3, 70000], b""), "b": ("F16", [1], b"\0\x7c")},
    ):
        table, data = {"__metadata__": {"format": "pt"}}, b""
        for name, (dtype, shape, values) in tensors.items():
            offsets = [len(data), len(data := data + values)]
            table[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(table, separators=",:").encode()
        yield struct.pack("<Q", len(text)) + text + data
        yield text + b"\0" + data
        yield text + b"\0" + data[:-1]  # a mutation seldom takes only the end


def idx():
    for shape in ([3], [2, 3], [2, 2, 2], [1, 2, 2, 3]):
        plain = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
        plain += bytes(range(math.prod(shape)))
        yield plain
        yield gzip.compress(plain, mtime=0)
        yield gzip.compress(plain[:6], mtime=0) + gzip.compress(plain[6:], mtime=0)
    # Long enough to be read in several pieces.
    yield gzip.compress(struct.pack(">2I", 0x801, 300_000) + bytes(300_000), mtime=0)


def tar():
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for name, kind, notes in (
            ("a.png", tarfile.REGTYPE, {"size": "3"}),
            ("folder/" * 16 + "a.txt", tarfile.REGTYPE, {}),
            ("folder", tarfile.DIRTYPE, {}),
            ("link", tarfile.SYMTYPE, {}),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.pax_headers = kind, notes
            member.size = 3 if member.isreg() else 0
            with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
                archive.addfile(member, io.BytesIO(b"abc"))
                end = archive.offset
            yield file.getvalue()[: end + 512]
    member = tarfile.TarInfo("huge")
    member.size = 1 << 40
    yield member.tobuf(tarfile.GNU_FORMAT)


def text():
    row = '{"file_name": "a\\\\b.png", "text": ["caf\xe9", "two"], "label": 3.0}'
    for parser, typed in (
        (b"c", 'file_name,text,label\r\na.png, "one, ""two""\nthree",1\nb.png,caf\xe9\n'),
        (b"c", "sep=;\n\nImage;Caption;;\na.png;one;;\n"),
        (b"c", "file\tprompt\ra.png\tone"),
        (b"l", f"{row}\n\n{row}\n"),
        (b"j", row),
        (b"t", " caf\xe9\r\nau lait\r"),
    ):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
            yield parser + typed.encode(encoding)
    yield b"eExif\0\0MM" + struct.pack(">HIHHHIH2x", 42, 8, 1, 0x112, 3, 1, 6)
    yield b"eII" + struct.pack("<HIH12xHHII", 42, 8, 2, 0x112, 4, 1, 8)


def control():
    """In the notation of control.cpp."""
    joined = "31hPt13HS\n2hPt23hS\n"
    group = f"{joined}0p3012_0\n"
    pairs = f"{joined}0p201_0;0p212_=;0p202g0\n"
    yield from map(
        str.encode,
        (
            f"{joined}0t1a;1t3abc;2t1_\n0l\n...1l\n2l\n",
            f"{joined}0t1a\n..........",
            f"{joined}1f4x\n",
            f"{joined}0b0__;1b0__\n.....0b0__\n.......",
            "21hPx12HS\n2hPt13HS\n3h\n..........",
            "41hPt14HS;2hPt24HS;3hPt34HS\n1!\\\x08\x0a\0\0\0\0\0\0\0\n2$\n",
            f"{group}0cp1As700;1cp1As700;2cq1As700\n0b1__;1b1_q\n......",
            f"{group}0cp1As731233111;1cp1As731233222;2cp1As731233333\n",
            f"{group}0cp1As700;1cp1Ar700\n..",
            f"{group}0cp1As700;2b0w_\n..1cp1As700\n..2b0__\n......",
            f"{group}1cp1As700\n0l\n..",
            f"{joined}0p3012V0\n0vA0p212;1vA0p212\n..2vA1q13\n0vA0p0\n......",
            f"{pairs}0cp1As700;1cp1Bs700;2cp1Cs700\n..",
            f"{pairs}0cp1AG700;1cp2AG700BG700\n....2cp1CG700\n....",
            "m0a==\n0w1_\n0t3abc\n0Ww;0b\n0v2212133010\n0l1\n",
            "m0a==;0w0a;0t3___\n0l0\n",
            "m0a==\n0w1_\n....0f5x\n",
            "m0f5x\n",
        ),
    )


NUMBERS = ["-1", "0.5", "1e300", str(2**32), str(2**62), str(2**63 - 1), str(2**64 - 1)]
JSON = [*NUMBERS, "null", "true", "[]", "{}", '"":0,', "\\u0000", "\\ud800", "/**/", "[" * 8]
WORDS = {
    safetensors: [*JSON, '"F32"', '"F16"', '"BF16"', '"dtype":', '"shape":', '"data_offsets":'],
    idx: ["\0\0\x08", "\0\0\0\x01", "\0\x01\0\0", "\xff\xff\xff\xff", "\x1f\x8b\x08"],
    tar: [*NUMBERS, "ustar\0", "9 path=a\n", "9 size=1\n", "77777777777", "\x80\0\0\0\x7f\xff"],
    text: [*JSON, "file_name", "caption", "label", '""', "\r\n", "\xef\xbb\xbf", "\xfe\xff"],
    control: ["1cp1As700\n", "2cp1BG700\n", "1vA0p0\n", "0p201_0\n", "1b1__\n", "0l\n", "...."],
}

if __name__ == "__main__":
    for target, words in WORDS.items():
        folder = Path(sys.argv[1]) / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed-{number}").write_bytes(seed)
        escaped = ("".join(f"\\x{ord(letter):02x}" for letter in word) for word in words)
        folder.with_suffix(".dict").write_text("".join(f'"{word}"\n' for word in escaped))
