"""`python -m normc`, the same as the `normc` command."""

from normc.tools.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
