"""Run this directory's tests in a network namespace that has only loopback.

Unless pytest is already in one, it starts a second pytest process in a new namespace, and replays
that process's reports as its own. The tests are skipped if no namespace can be created.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from network_isolation import IsolationUnavailableError, get_isolation_prefix, is_isolated

REPORT_FD_VARIABLE = "BUBBLENET_TEST_REPORT_FD"
EXIT_TIMEOUT_S = 30


class ReportWriter:
    """The plugin of the isolated process, which writes each report as a line of JSON."""

    def __init__(self, config, descriptor):
        os.set_inheritable(descriptor, False)
        self._config = config
        self._stream = os.fdopen(descriptor, "w")

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        print(json.dumps(data), file=self._stream, flush=True)


class IsolatedSession:
    """The plugin of the outer process, which delegates this directory's tests."""

    def __init__(self):
        self._stack = ExitStack()
        self._process = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not is_node_test(item):
            return None
        try:
            prefix = get_isolation_prefix()
        except IsolationUnavailableError as error:
            item.add_marker(pytest.mark.skip(reason=f"needs network isolation: {error}"))
            return None
        if self._process is None:
            self._start_process(prefix, item)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._read_reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if nextitem is None or not is_node_test(nextitem):
            self._process.wait(EXIT_TIMEOUT_S)
            self._stop_process()
        return True

    def pytest_sessionfinish(self):
        self._stop_process()

    def _start_process(self, prefix, first_item):
        """Start pytest on the consecutive node tests that begin with `first_item`."""
        items = first_item.session.items
        node_ids = [
            item.nodeid
            for item in itertools.takewhile(is_node_test, items[items.index(first_item) :])
        ]
        read_descriptor, write_descriptor = os.pipe()
        self._reports = self._stack.enter_context(os.fdopen(read_descriptor))
        self._output = self._stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        base_temp = first_item.config._tmp_path_factory.mktemp("isolated")
        command = [*prefix, sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
        self._process = subprocess.Popen(
            [*command, f"--basetemp={base_temp}", *node_ids],
            cwd=first_item.config.rootpath,
            env={**os.environ, REPORT_FD_VARIABLE: str(write_descriptor), "PYTEST_ADDOPTS": ""},
            pass_fds=[write_descriptor],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )
        os.close(write_descriptor)

    def _stop_process(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
        self._stack.close()

    def _read_reports(self, item):
        """Yield the reports of `item`, or a failure if the process exits before its teardown."""
        config = item.config
        for line in self._reports:
            report = config.hook.pytest_report_from_serializable(
                config=config, data=json.loads(line)
            )
            assert report.nodeid == item.nodeid, (
                "The isolated process ran the tests in another order."
            )
            if isinstance(report.longrepr, list):  # A skip's location and reason.
                report.longrepr = tuple(report.longrepr)
            yield report
            if report.when == "teardown":
                return
        self._output.seek(0)
        message = f"The isolated pytest process exited early:\n{self._output.read()}"
        yield pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")


def is_node_test(item):
    return item.path.is_relative_to(Path(__file__).parent)


def pytest_configure(config):
    if REPORT_FD_VARIABLE in os.environ:
        config.pluginmanager.register(ReportWriter(config, int(os.environ.pop(REPORT_FD_VARIABLE))))
    elif not is_isolated():
        config.pluginmanager.register(IsolatedSession())
