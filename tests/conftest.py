import pytest


def pytest_addoption(parser):
    parser.addoption("--checkpoint", help="also compare this file or diffusers folder with diffusers")
    parser.addoption("--checkpoint-config", help="for a file: the diffusers folder or hub id that has its configs")
    parser.addoption("--checkpoint-device", default="auto", help="where Impasto runs it")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's engines, or another test's."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("IMPASTO_HOME", str(folder))
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Whoever asks for the GPU tests wants them run: a skip would read as a pass."""
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A GPU test was skipped: {report.longrepr[-1]}"
    return report
