"""Real processes under real faults: `lab` makes the hosts, and `scenarios` harms them."""
