"""`python -m qatforge`."""

from qatforge.cli import main

if __name__ == "__main__":
    main()
