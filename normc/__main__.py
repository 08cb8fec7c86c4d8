"""`python -m normc`, the same as the `normc` command."""

from normc.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
