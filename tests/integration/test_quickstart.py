from unittest import mock

import pytest

import quickstart


def write_python_stub(path, version):
    """Write a stub that prints `version` or, if that is None, fails like an inactive pyenv shim."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho Python {version}\n" if version else "#!/bin/sh\nexit 127\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def _hide_system_interpreters(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(quickstart, "PYTHON", str(tmp_path / ".venv/bin/python"))


@pytest.mark.parametrize(
    ("running", "others", "expected"),
    [
        ("3.13.2", {"python3.14": "3.14.1"}, "python3"),
        ("3.15.1", {"python3.14": "3.14.1", "python3.13": "3.13.2"}, "python3.14"),
        ("3.11.7", {"python3.14": None, "python3.13": "3.13.2"}, "python3.13"),
        ("3.14.1", {".venv/bin/python": "3.13.2"}, ".venv/bin/python"),
    ],
)
def test_find_interpreter_prefers_supported_version(
    tmp_path, monkeypatch, running, others, expected
):
    monkeypatch.setattr("sys.executable", write_python_stub(tmp_path / "python3", running))
    for name, version in others.items():
        write_python_stub(tmp_path / name, version)
    assert tmp_path / quickstart.find_interpreter() == tmp_path / expected


def test_find_interpreter_explains_how_to_install_supported_version(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", write_python_stub(tmp_path / "python3", "3.15.1"))
    with pytest.raises(SystemExit, match=r"uv python install 3\.14"):
        quickstart.find_interpreter()


def test_find_interpreter_rejects_unsupported_environment_without_deleting_it(tmp_path):
    write_python_stub(tmp_path / ".venv/bin/python", "3.11.7")
    with pytest.raises(SystemExit, match=r"\.venv has another"):
        quickstart.find_interpreter()
    assert (tmp_path / ".venv/bin/python").exists()


@pytest.fixture
def run_setup(monkeypatch):
    """Return a function that runs `quickstart.py setup` on a platform, with a mock installer."""

    def run_on_platform(system, machine):
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("platform.machine", lambda: machine)
        quickstart.main()

    monkeypatch.setattr("sys.argv", ["quickstart.py", "setup"])
    monkeypatch.setattr("os.execv", mock.Mock())
    monkeypatch.setattr(quickstart, "install_requirements", mock.Mock())
    return run_on_platform


@pytest.mark.parametrize(
    ("system", "machine", "message"),
    [("Windows", "AMD64", "needs WSL"), ("Darwin", "x86_64", "Intel Mac")],
)
def test_main_rejects_unsupported_platform_before_installing(run_setup, system, machine, message):
    with pytest.raises(SystemExit, match=message):
        run_setup(system, machine)
    quickstart.install_requirements.assert_not_called()


@pytest.mark.parametrize(
    ("system", "machine"), [("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")]
)
def test_main_installs_on_supported_platform(run_setup, system, machine):
    run_setup(system, machine)
    quickstart.install_requirements.assert_called_once()
