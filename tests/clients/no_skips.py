"""A pytest plugin that fails the run if anything was skipped."""

import pytest


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", []) + reporter.stats.get("xfailed", []):
        reporter.write_line(f"\nerror: {report.nodeid} must not be skipped")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
