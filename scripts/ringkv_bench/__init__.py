"""The benchmark suites behind `scripts/bench`.

`peers`, `cluster`, `files` and `engine` are the suites. Each starts its own `servers`, drives
them through `load`, reads `machine` and `process` counters, and returns a `report`.
"""
