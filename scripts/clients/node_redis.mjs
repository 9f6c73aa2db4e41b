// Does a round with node-redis and its cache for each line of input. Usage: node_redis.mjs PORT PORT PORT
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { BasicPooledClientSideCache, createSentinel } from "redis";

// The client logs a failed attempt to find a sentinel on standard output, which is for the answers.
console.log = console.error;

const sentinelRootNodes = process.argv.slice(2).map((port) => ({ host: "127.0.0.1", port: Number(port) }));
const options = { name: "mymaster", sentinelRootNodes, RESP: 3 };
const cache = new BasicPooledClientSideCache({});
const reader = createSentinel({ ...options, clientSideCache: cache, nodeClientOptions: { name: "check" } });
const writer = createSentinel(options);
await Promise.all([reader, writer].map((client) => client.on("error", console.error).connect()));

async function round(token) {
  await writer.set("round", token);
  // The old value is cached, so this ends only after an invalidation.
  while ((await reader.get("round")) !== token) await setTimeout(10);
  const hits = cache.stats().hitCount;
  while (cache.stats().hitCount === hits) assert.equal(await reader.get("round"), token);
}

async function succeeds(token) {
  try {
    await round(token);
    return true;
  } catch (error) {
    if (error instanceof assert.AssertionError) throw error;
    console.error(error);
    return false;
  }
}

for await (const token of createInterface({ input: process.stdin })) {
  while (!(await succeeds(token))) await setTimeout(100);
  process.stdout.write(`${token}\n`);
}
process.exit(0);
