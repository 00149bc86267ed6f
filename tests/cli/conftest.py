import json

import pytest
from typer.testing import CliRunner

from jointmatrix.cli.main import app


class Command:
    def __call__(self, line, status=0, **options):
        result = CliRunner().invoke(app, line, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    def json(self, line):
        return json.loads(self(line + " --json").stdout, parse_constant=pytest.fail)

    def error(self, line):
        """The one line that a failure gives."""
        result = self(line, status=1)
        [message] = [x for x in result.stderr.splitlines() if not x.startswith("Using the ")]
        assert message.startswith("error: ") and not result.stdout
        return message


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `jointmatrix` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Command()
