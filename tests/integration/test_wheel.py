import shutil
import zipfile
from pathlib import Path

from launch.tpu import SHIPPED
from tests.support.processes import ROOT, start_process, wait_for_output


def test_build_wheel_includes_every_file_and_finds_presets_outside_checkout(tmp_path):
    for name in SHIPPED:
        ignore = shutil.ignore_patterns("__pycache__")
        source, destination = ROOT / name, tmp_path / "source" / name
        destination.parent.mkdir(exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, destination, ignore=ignore)
        else:
            shutil.copy(source, destination)
    expected_files = {
        path.relative_to("source").as_posix() for path in Path("source").glob("*/**/*.*")
    }
    build_script = "from setuptools import build_meta; build_meta.build_wheel('..')"
    wait_for_output(start_process("-c", build_script, cwd="source"))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected_files <= set(wheel.namelist())
        wheel.extractall("site")
    assert sum(path.stat().st_size for path in Path("site").rglob("demo*.safetensors")) < 5e6
    arguments = ("-m", "launch.main", "--config=configs/ffhq.py")
    process = start_process(*arguments, PYTHONPATH=str(tmp_path / "site"))
    assert "FFHQ" in wait_for_output(process, status=1)
