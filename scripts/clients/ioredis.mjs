// Checks ioredis against three members. Usage: ioredis.mjs PORT PORT PORT
import assert from "node:assert/strict";
import { once } from "node:events";
import Redis from "ioredis";

const ports = process.argv.slice(2).map(Number);
const [writer, waiter] = ports.slice(0, 2).map((port) => new Redis({ port, db: 2 }));
const listener = new Redis({ sentinels: [{ host: "127.0.0.1", port: ports[2] }], name: "mymaster" });

await writer.multi().hset("user", { name: "Ada", visits: 1 }).zadd("ranks", 1.5, "Ada").exec();
assert.deepEqual(await waiter.hgetall("user"), { name: "Ada", visits: "1" });
assert.equal(await waiter.zscore("ranks", "Ada"), "1.5");

writer.defineCommand("echoJson", { numberOfKeys: 0, lua: "return cjson.encode(ARGV)" });
assert.equal(await writer.echoJson("a", "b"), '["a","b"]');

const popped = waiter.blpop("tasks", 0);
await writer.rpush("tasks", "first");
assert.deepEqual(await popped, ["tasks", "first"]);

await listener.psubscribe("news.*");
const heard = once(listener, "pmessage");
assert.equal(await writer.publish("news.today", "hello"), 1);
assert.deepEqual(await heard, ["news.*", "news.today", "hello"]);

await Promise.all([writer, waiter, listener].map((client) => client.quit()));
