// A BullMQ application. Usage: bullmq_jobs.mjs work | enqueue FIRST END
import { Queue, Worker } from "bullmq";
import Redis from "ioredis";

const sentinels = [9380, 9381, 9379].map((port) => ({ host: "127.0.0.1", port }));
const connection = { sentinels, name: "mymaster" };
const [role, first, end] = process.argv.slice(2);
const ignore = () => {};

if (role === "work") {
  const redis = new Redis(connection).on("error", ignore);
  const finish = (job) => redis.sadd("done", job.data.number);
  new Worker("jobs", finish, { connection, concurrency: 4 }).on("error", ignore);
} else {
  const queue = new Queue("jobs", { connection });
  for (let number = Number(first); number < Number(end); number++) {
    await queue.add("finish", { number }, { priority: number % 3, delay: number % 5 });
  }
  await queue.close();
}
