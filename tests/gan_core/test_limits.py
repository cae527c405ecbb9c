"""The readers reject input that exceeds a documented limit, without allocating much memory."""

import bz2
import struct
import zipfile
import zlib

from tests.support.images import create_noise_images, encode_png
from tests.support.processes import start_process, wait_for_output

MEMORY_LIMITED_PROGRAM = """
import resource, sys
from gan_core import read_classes, read_label_map, read_photos

read_photos("valid.zip")  # Its threads reserve their memory now.
status = dict(line.split(":") for line in open("/proc/self/status"))
limit = int(status["VmData"].split()[0]) * 1024 + 2**29
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for call in sys.argv[1:]:
    try:
        eval(call)
    except ValueError as error:
        print(str(error).replace("\\n", " "))
"""


def write_zip(path, data, count=1, declared_size=None, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for index in range(count):
            archive.writestr(f"{index}.png", data)
            archive.filelist[-1].file_size = declared_size or len(data)


def test_readers_reject_oversized_input_under_memory_limit(tmp_path):
    png = encode_png(create_noise_images(1)[0])
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    oversized_png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (tmp_path / "huge.png").write_bytes(oversized_png)
    write_zip(tmp_path / "valid.zip", png, count=40, method=zipfile.ZIP_BZIP2)
    write_zip(tmp_path / "member.zip", png, declared_size=2**29)
    write_zip(tmp_path / "many.zip", png, count=2000, declared_size=2**27)
    with zipfile.ZipFile(tmp_path / "understated.zip", "w") as archive:  # 4 GiB, declared as 1 KiB
        compressed_block = bz2.compress(bytes(2**25))
        archive.writestr("0.png", compressed_block * 128)
        archive.filelist[-1].compress_type, archive.filelist[-1].file_size = zipfile.ZIP_BZIP2, 1024
    (tmp_path / "classes.txt").write_text("".join(f"class {index}\n" for index in range(5000)))
    (tmp_path / "sparse.csv").write_text("id,name\n0,sky\n999999999,road\n")
    expected_messages = {
        "read_photos('huge.png')": "with over 178,956,970 pixels",
        "read_label_map('huge.png')": "with over 178,956,970 pixels",
        "read_photos('member.zip')": "unpacks to 512 MiB, over 100 times its size",
        "read_photos('many.zip')": "unpacks to 250 GiB, over 100 times its size",
        "read_photos('understated.zip')": "cannot be unpacked (Bad CRC",
        "read_classes('classes.txt')": "4,096",
        "read_classes('sparse.csv')": "sparse.csv",
        "read_classes(10**9)": "4,096",
    }
    process = start_process("-c", MEMORY_LIMITED_PROGRAM, *expected_messages, cwd=tmp_path)
    actual_messages = wait_for_output(process).splitlines()
    pairs = zip(actual_messages, expected_messages.values(), strict=True)
    missing_messages = [expected for actual, expected in pairs if expected not in actual]
    assert missing_messages == [], actual_messages
