"""`python -m jointmatrix` is the `jointmatrix` command."""

from jointmatrix.cli.main import app

app(prog_name="jointmatrix")
