"""Communication between ranks: `ht.init()` and the torch.distributed backend."""
