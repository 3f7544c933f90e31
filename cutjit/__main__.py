"""`python -m cutjit`."""

from cutjit.cli import main

if __name__ == "__main__":
    main()
