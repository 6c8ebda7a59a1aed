"""Appending keys to a paged cache, in place. A slot of −1 marks a padding token, which is not stored."""

import kernfuzz as kf

PAGES, PAGE = kf.Dim("pages", 1, 32), kf.Dim.of("page_size", 1, 8, 16, 32)
TOKENS, HEADS, SIZE = kf.Dim("tokens", 0, 128), kf.Dim("heads", 1, 8), kf.Dim("head_size", 1, 128)


@kf.op(
    cache=kf.Tensor(PAGES, PAGE, HEADS, SIZE),
    keys=kf.Tensor(TOKENS, HEADS, SIZE),
    slots=kf.Indices(TOKENS, below=PAGES * PAGE, unique=True, sentinel=-1),
)
def cache_append(cache, keys, slots):
    for token, slot in enumerate(slots):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = keys[token]
    return cache


OPTIONS = {
    "backend": "torch",
    "dtypes": ["bfloat16", "float16", "float32"],
    "mutates": ["cache"],
    "inputs": {"cache": kf.Input(contiguous=True)},  # the keys may be a strided slice of a projection
    "nonfinite": True,
    "deterministic": True,
    "max_elements": 2**18,
}


@kf.target(cache_append, **OPTIONS)
def paged_append(cache, keys, slots):
    real = slots >= 0
    cache.view(-1, *cache.shape[2:])[slots[real]] = keys[real]


@kf.target(cache_append, **OPTIONS)
def faulty_paged_append(cache, keys, slots):
    """A slot of −1 wraps around to the last one."""
    for slot, key in zip(slots.tolist(), keys, strict=True):
        cache.view(-1, *key.shape)[slot] = key
