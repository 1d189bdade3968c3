"""Speed against peers. Run `python -m bench --help`."""
