"""Speed, memory and quality, measured. Run `python -m benchmarks [NAME ...]` on an otherwise idle machine."""
