"""The benchmark suites behind `scripts/bench`.

`cli` lists the suites. Each starts its own `servers`, drives them through `load`, reads `machine`
and `process` counters, and returns a `report`.
"""
