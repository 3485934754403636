"""Runs lmscale from a checkout: python run.py --config=configs/quickstart.py"""

from lmscale.cli import main

if __name__ == "__main__":
    main()
