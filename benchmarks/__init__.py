"""Benchmarks of torch_softmax_ext beside its peers. Run `python -m benchmarks --help`."""
