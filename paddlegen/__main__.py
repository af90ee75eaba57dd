"""`python -m paddlegen`."""

from paddlegen.cli import main

if __name__ == "__main__":
    main()
