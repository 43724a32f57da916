"""Django's cache backend, against the gateway whose URL is the argument."""

import sys

from django.conf import settings
from django.core.cache import cache

BACKEND = "django.core.cache.backends.redis.RedisCache"
settings.configure(CACHES={"default": {"BACKEND": BACKEND, "LOCATION": sys.argv[1]}})

cache.set("object", {"a": [1, 2]}, timeout=100)
assert cache.get("object") == {"a": [1, 2]}
assert (cache.add("object", 1), cache.add("count", 1)) == (False, True)
assert (cache.incr("count", 5), cache.decr("count")) == (6, 5)
assert (cache.touch("object", None), cache.touch("none")) == (True, False)
assert cache.set_many({"a": 1, "b": "two"}, timeout=100) == []
assert cache.get_many(["a", "b", "c"]) == {"a": 1, "b": "two"}
assert cache.get_or_set("c", lambda: 3) == 3
cache.delete_many(["a", "b"])
cache.set("c", 4, timeout=0)
assert not any(map(cache.has_key, "abc"))
assert cache.clear()
assert cache.get("object") is None

print("passed")
