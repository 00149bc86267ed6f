"""The `jointmatrix` command. Each subcommand is a module with one function, which `main` registers."""
