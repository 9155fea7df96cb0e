"""Each case times fdg beside its baseline in one run. See `python -m benchmarks --help`."""
