"""Bills a chat request as Claude does: a cached prefix costs a tenth, and writing to the cache a quarter more."""

import hashlib
import json
import math
from typing import Any

MODEL = "anthropic/claude-scripted"
# USD per million tokens.
PROMPT_PRICE = 2.0
COMPLETION_PRICE = 10.0
READ_FACTOR = 0.1
WRITE_FACTOR = 1.25
BYTES_PER_TOKEN = 3
COMPLETION_TOKENS = 200
LEAST_CACHED_TOKENS = 1024
# How far before a request's end an earlier request's end is looked for.
LOOKBACK_BLOCKS = 20

_cached_prefixes: set[bytes] = set()


def bill(body: bytes) -> dict[str, Any]:
    """The `usage` of a request. Its top-level `cache_control` caches all of it, and any change spoils what follows."""
    request = json.loads(body)
    digest, tokens, prefixes = hashlib.sha256(), 0, []
    for block in (request.get("tools"), *request["messages"]):
        text = json.dumps(block, separators=(",", ":")).encode()
        digest.update(text)
        tokens += math.ceil(len(text) / BYTES_PER_TOKEN)
        prefixes.append((digest.digest(), tokens))

    read = written = 0
    if "cache_control" in request and tokens >= LEAST_CACHED_TOKENS:
        read = max((size for prefix, size in prefixes[-LOOKBACK_BLOCKS:] if prefix in _cached_prefixes), default=0)
        written = tokens - read
        _cached_prefixes.add(digest.digest())
    weighted = (tokens - read - written) + READ_FACTOR * read + WRITE_FACTOR * written
    return {
        "prompt_tokens": tokens,
        "completion_tokens": COMPLETION_TOKENS,
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        "cost": round((weighted * PROMPT_PRICE + COMPLETION_TOKENS * COMPLETION_PRICE) / 1e6, 9),
    }
