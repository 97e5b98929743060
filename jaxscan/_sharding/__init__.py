"""Keeps a call's work on the devices that hold its data.

- shards.py passes states between the pieces of a sharded line.
- steps.py finds the first and the previous step, which may be on another shard.
- varying.py has the types of values inside shard_map.
- explicit.py has the shardings that are part of an array's type.
- builtin.py and custom.py run scans and reductions across shards, for any operator or combine.
"""
