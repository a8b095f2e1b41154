"""`ht.shard`: hooks around the library's sharding engine. docs/sharding.md says how it works."""
