"""`python train.py ...` is `tenuto train ...`, straight from a clone."""

import sys

from tenuto.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
