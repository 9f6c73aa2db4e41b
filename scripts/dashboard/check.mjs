// Checks the dashboard of a fresh `hedgerow dev` cluster, and of a ledger, in headless Chromium.
//
// Usage: node check.mjs PATH/TO/hedgerow [--screenshot FILE]
// The browser is $CHROMIUM, or else `chromium` on the PATH.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import { chromium } from "playwright-core";

const PATIENCE_MS = 30_000;
const SCREENSHOT_PATIENCE_MS = 90_000;
const MEMBERS = 3;
const PIPED = { stdio: ["ignore", "pipe", "inherit"] };
const BANNER_LINE = /(\S+) +(?:redis-cli -p |JSON-RPC on [\d.]+:)(\d+) +(?:etcdctl \S+ \S+ +)?(http:\/\/[\d.:]+)\S* +pid (\d+)/;

const { values: options, positionals: [binary] } = parseArgs({
  options: { screenshot: { type: "string" } },
  allowPositionals: true,
});
assert(binary, "usage: check.mjs PATH/TO/hedgerow [--screenshot FILE]");

function isFree(port) {
  return new Promise((resolve) => {
    const server = createServer().on("error", () => resolve(false));
    server.listen(port, "127.0.0.1", () => server.close(() => resolve(true)));
  });
}

/** The first of some consecutive free ports, below those that the kernel hands out. */
async function freePorts() {
  for (;;) {
    const first = randomInt(20_000, 30_000);
    const free = await Promise.all(Array.from({ length: MEMBERS }, (_, index) => isFree(first + index)));
    if (free.every(Boolean)) return first;
  }
}

async function readBanner(dev) {
  const members = [];
  for await (const line of createInterface({ input: dev.stdout, signal: AbortSignal.timeout(PATIENCE_MS) })) {
    const [, name, port, origin, pid] = line.match(BANNER_LINE) ?? [];
    if (name) members.push({ name, origin, port: Number(port), pid: Number(pid) });
    if (members.length === MEMBERS) return members;
  }
  assert.fail("hedgerow dev did not announce its members");
}

const statusOf = async ({ origin }) => (await fetch(`${origin}/status`)).json();

/** Writes and reads in a closed loop, until the socket that it returns is destroyed. */
function load({ port }) {
  const command = (...words) => `*${words.length}\r\n${words.map((word) => `$${word.length}\r\n${word}\r\n`).join("")}`;
  const socket = connect({ port, host: "127.0.0.1", noDelay: true });
  let sent = 0;
  const send = () => {
    const key = `key:${sent % 1000}`;
    socket.write(sent++ % 2 ? command("GET", key) : command("SET", key, "value"));
  };
  return socket.on("connect", send).on("data", send).on("error", (error) => console.error(error));
}

/** Opens a member's dashboard, and collects what it must never do in `faults`. */
async function open(browser, { origin }, fakeStatus) {
  const page = await browser.newPage({ viewport: { width: 1152, height: 680 } });
  const faults = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => faults.push(error.message));
  // Chromium reports violations of the content security policy here too.
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin !== origin && faults.push(request.url()));
  if (fakeStatus) await page.route("**/status", (route) => route.fulfill({ json: fakeStatus() }));
  const response = await page.goto(origin);
  assert.match(response.headers()["content-security-policy"] ?? "", /default-src 'self'/);
  const see = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
  const close = async () => {
    assert.deepEqual(faults, []);
    await page.close();
  };
  return { page, see, close };
}

/** The leader moves at will, so ask just before it matters. */
async function roles(members) {
  const deadline = Date.now() + PATIENCE_MS;
  while (Date.now() < deadline) {
    const status = await statusOf(members[0]);
    const leader = members.find(({ name }) => name === status.leader);
    if (leader) return [leader, ...members.filter((member) => member !== leader)];
  }
  assert.fail("no member leads");
}

async function showsLoad(browser, members) {
  const [, follower] = await roles(members);
  const { page, see, close } = await open(browser, follower);
  await see("#state", /^ready$/);
  await see("#name", follower.name);
  assert.equal(await page.locator("#members tr").count(), MEMBERS);
  await see("#schedule li", /\w/);
  await see("#links td", /\d [µm]s/);

  const sockets = Array.from({ length: 4 }, () => load(follower));
  try {
    await see("#throughput b", /[1-9]/);
    for (const figure of ["#writes", "#reads"]) await see(`${figure} .line-1 b`, /\d [µm]?s$/);
    await see("#fast b", /[1-9].*%/);
    await page.locator("#throughput path[d*=L]").waitFor({ state: "attached" });
    if (options.screenshot) {
      // The charts are full once a line starts at their left edge.
      const full = page.locator('#writes path[d^="M0."]').first();
      await full.waitFor({ state: "attached", timeout: SCREENSHOT_PATIENCE_MS });
      await page.screenshot({ path: options.screenshot, fullPage: true });
    }
  } finally {
    sockets.forEach((socket) => socket.destroy());
  }
  await page.setViewportSize({ width: 360, height: 720 });
  assert.equal(await page.locator("html").evaluate((root) => root.scrollWidth), 360, "too wide for a phone");
  await close();
}

async function computesFigures(browser, [member]) {
  const status = await statusOf(member);
  let polls = 0;
  let restarts = false;
  const { page, see, close } = await open(browser, member, () => {
    polls += restarts ? -1 : 1;
    // Old slow requests that must not count, and a steady flow of two speeds.
    const counts = { 4: 90 * (1000 + polls), 8: 10 * (1000 + polls), 15: 1e6 };
    const writes = { ...status.writes, buckets: status.writes.buckets.map((_, index) => counts[index] ?? 0) };
    return { ...status, writes, decisions: 1e6 + 4 * polls, fast_decisions: 1000 + 3 * polls };
  });
  await see("#writes .line-0 b", /^796 µs$/);
  await see("#writes .line-1 b", /^15.6 ms$/);
  await see("#fast b", /^75%$/);
  await see("#throughput b", /^0$/);
  assert.deepEqual(await page.locator("#reads b").allTextContents(), ["–", "–"]);
  restarts = true;
  await see("#throughput b", "–");
  await close();
}

async function keepsMarkupAsText(browser, [member]) {
  const markup = (text) => `"><img class="planted" src="planted">${text}`;
  const plant = (value, key) => {
    if (typeof value === "string") return markup(value);
    if (Array.isArray(value)) return value.map(plant);
    if (value === null || typeof value !== "object") return value;
    const rename = key === "links" ? markup : String;
    return Object.fromEntries(Object.entries(value).map(([name, inner]) => [rename(name), plant(inner, name)]));
  };
  const status = plant({ ...(await statusOf(member)), troubles: ["trouble"] });
  const { page, see, close } = await open(browser, member, () => status);
  for (const place of ["#name", "#identity", "#troubles li", "#members th", "#members td", "#schedule li", "#links th"]) {
    await see(place, markup(""));
  }
  await see("#links td", /\d [µm]s/);
  assert.equal(await page.locator(".planted").count(), 0);
  await close();
}

async function showsFailures(browser, members) {
  const [leader, follower, other] = await roles(members);
  const { page, see, close } = await open(browser, follower);
  await see("#state", /^ready$/);
  process.kill(leader.pid, "SIGKILL");
  await see("#members tr", new RegExp(`^${leader.name}unreachable`));
  await see("#members th", new RegExp(`^(${follower.name}|${other.name})leader$`));
  await see("#troubles li", leader.name);
  process.kill(other.pid, "SIGKILL");
  await see("#state", "no quorum");

  // From here on, refused polls are errors in the console.
  page.removeAllListeners("console");
  process.kill(follower.pid, "SIGKILL");
  await see("#state", "not answering");
  await close();
}

async function showsLedger(browser, scratch) {
  const [dir, port] = [join(scratch, "ledger"), await freePorts()];
  const dev = spawn(binary, ["ledger", "dev", "--nodes", MEMBERS, "--dir", dir, "--port", port], PIPED);
  const exit = once(dev, "exit");
  try {
    const [first, second] = await readBanner(dev);
    const { see, close } = await open(browser, first);
    await see("#state", /^ready$/);
    const wallet = (...words) =>
      execFileSync(binary, ["ledger", "wallet", "--rpc", port, "--file", join(dir, "wallet.toml"), ...words]);
    wallet("pay", wallet("new").toString().trim(), "1000");
    await see("#ledger", /^Accepted1Rejected0/);
    process.kill(second.pid, "SIGKILL");
    await see("#state", "too little stake");
    await close();
  } finally {
    dev.kill();
    await exit;
  }
}

const executablePath = process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const dir = mkdtempSync(join(tmpdir(), "hedgerow-dashboard-"));
const dev = spawn(binary, ["dev", "--dir", dir, "--port", await freePorts()], PIPED);
const exit = once(dev, "exit");
try {
  const members = await readBanner(dev);
  for (const check of [showsLoad, computesFigures, keepsMarkupAsText, showsFailures]) {
    await check(browser, members);
    console.log(`ok: ${check.name}`);
  }
  await showsLedger(browser, dir);
  console.log("ok: showsLedger");
} finally {
  await browser.close();
  dev.kill();
  await exit;
  rmSync(dir, { recursive: true });
}
