// ioredis and node-redis, against the gateway whose URL is the argument.

const assert = require("node:assert/strict");
const Redis = require("ioredis");
const { createClient } = require("redis");

async function ioredis(url) {
  const client = new Redis(url, { enableAutoPipelining: true });
  client.defineCommand("limit", {
    numberOfKeys: 1,
    lua: "local n = redis.call('incr', KEYS[1]) if n == 1 then redis.call('pexpire', KEYS[1], ARGV[1]) end return n",
  });
  const counts = await Promise.all(Array.from({ length: 200 }, () => client.limit("rate", 100000)));
  assert.deepEqual(counts, counts.map((_, index) => index + 1));
  assert.ok((await client.pttl("rate")) > 0);
  assert.deepEqual(await client.multi().set("a", 1).append("a", 2).exec(), [[null, "OK"], [null, 2]]);
  await assert.rejects(client.hset("a", "b", 1), /only strings and keys/);
  await client.quit();
}

async function nodeRedis(url, RESP) {
  const client = await createClient({ url, RESP }).connect();
  await client.flushDb();
  await Promise.all(Array.from({ length: 3000 }, (_, index) => client.set(`key:${index}`, "v", { EX: 100 })));
  const found = new Set();
  for await (const keys of client.scanIterator({ MATCH: "key:*" })) keys.forEach((key) => found.add(key));
  assert.equal(found.size, 3000);
  assert.deepEqual(await client.multi().getDel("key:1").get("key:1").exec(), ["v", null]);
  await client.close();
}

(async (url) => {
  await ioredis(url);
  await nodeRedis(url, 2);
  await nodeRedis(url, 3);
  console.log("passed");
})(process.argv[2]);
