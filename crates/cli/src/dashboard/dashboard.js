// A member's dashboard.

import {
  NOTHING, amount, drawFacts, drawFigure, duration, fill, html, latency, percent, size, state, watch, whole,
} from "./common.js";

/**
 * @typedef {object} Member
 * @property {string} name
 * @property {string} address
 * @property {boolean} voter
 * @property {boolean} reachable
 * @property {boolean} lagging
 * @property {boolean} disk_full
 * @property {number} applied
 * @property {number} sync_us
 * @property {Record<string, number>} links Round trips in microseconds, by peer.
 */

/**
 * @typedef {object} Status
 * @property {string} name
 * @property {string} engine
 * @property {number} epoch
 * @property {string | null} leader
 * @property {string[]} schedule
 * @property {number} decisions
 * @property {number} fast_decisions
 * @property {number} forfeited
 * @property {number} rounds
 * @property {number} fallbacks
 * @property {number} checkpointed
 * @property {boolean} checkpointing
 * @property {number} stored_bytes
 * @property {number | null} audited
 * @property {boolean} quorum
 * @property {boolean} ready
 * @property {string[]} troubles
 * @property {import("./common.js").Requests} writes
 * @property {import("./common.js").Requests} reads
 * @property {number} client_commands
 * @property {{command: string, running_us: number, reserves_keys: boolean}[]} large_commands
 * @property {{client_bytes: number, client_bytes_max: number, clients_cut_off: number,
 *   largest_clients: {address: string, bytes: number}[]}} memory
 * @property {Member[]} members
 */

/** @typedef {ReturnType<typeof measure> & {at: number}} Point */

/** @param {Status} from @param {Status} to @param {number} seconds */
function measure(from, to, seconds) {
  const decisions = to.decisions - from.decisions;
  const isComparable = to.epoch === from.epoch && decisions > 0;
  return {
    rate: (to.client_commands - from.client_commands) / seconds,
    fast: isComparable ? (to.fast_decisions - from.fast_decisions) / decisions : NaN,
    writes: latency(from.writes, to.writes),
    reads: latency(from.reads, to.reads),
  };
}

/** @param {Status} from @param {Status} to */
function hasRestarted(from, to) {
  /** @param {Status} status */
  const counters = ({ client_commands, writes, reads }) =>
    [client_commands, ...writes.buckets, ...reads.buckets];
  const before = counters(from);
  return counters(to).some((count, index) => count < before[index])
    || (to.epoch === from.epoch && to.decisions < from.decisions);
}

/** @param {Point[]} points */
function drawFigures(points) {
  drawFigure("throughput", amount, points, { "commands a second": (point) => point.rate });
  for (const kind of /** @type {const} */ (["writes", "reads"])) {
    const { failures } = points[points.length - 1][kind];
    drawFigure(kind, duration, points, { p50: (it) => it[kind].p50, p99: (it) => it[kind].p99 }, failures);
  }
  drawFigure("fast", percent, points, { "of slots took one round": (point) => point.fast });
}

/** @param {Member} member */
function stateOf({ reachable, disk_full, lagging }) {
  if (!reachable) return state("bad", "unreachable");
  if (disk_full) return state("bad", "disk full");
  return lagging ? state("warn", "catching up") : state("good", "reachable");
}

/** @param {Status} status */
function drawMembers({ members, leader }) {
  const furthest = Math.max(...members.map(({ applied }) => applied));
  const rows = members.map((member) => {
    const mark = member.name === leader ? html("span", "mark good", "leader") : "";
    const numbers = [whole(member.applied), whole(furthest - member.applied), duration(member.sync_us)];
    return html(
      "tr",
      "",
      html("th", "", member.name, mark),
      html("td", "", stateOf(member)),
      html("td", "", member.voter ? "voter" : "newcomer"),
      html("td", "", member.address),
      ...numbers.map((text) => html("td", member.reachable ? "number" : "number stale", text)),
    );
  });
  fill("members", ...rows);
}

/** @param {Status} status */
function drawLinks({ members }) {
  const rows = members.map((from) => {
    // A Map, since a member may be called "constructor".
    const links = new Map(Object.entries(from.links));
    const cells = members.map((to) => {
      const delay = links.get(to.name);
      if (to === from) return html("td", "number stale", NOTHING);
      if (delay !== undefined) return html("td", "number", duration(delay));
      return from.reachable ? html("td", "number bad", "down") : html("td", "number", "unknown");
    });
    return html("tr", from.reachable ? "" : "stale", html("th", "", from.name), ...cells);
  });
  const names = members.map(({ name }) => html("th", "number", name));
  const head = html("tr", "", html("th", "", "From, to"), ...names);
  fill("links", html("thead", "", head), html("tbody", "", ...rows));
}

/** @param {Status} status */
function drawLargeCommands({ large_commands }) {
  const lines = large_commands.map(({ command, running_us, reserves_keys }) =>
    `${command}, for ${duration(running_us)}${reserves_keys ? "; writers of its keys wait" : ""}`);
  fill("large-commands", ...(lines.length ? lines : ["None is running"]).map((line) => html("li", "", line)));
}

/** @param {Status} status */
function drawMemory({ memory }) {
  drawFacts("memory", {
    "All clients": `${size(memory.client_bytes)} of ${size(memory.client_bytes_max)}`,
    "Cut off": whole(memory.clients_cut_off),
    ...Object.fromEntries(memory.largest_clients.map(({ address, bytes }) => [address, size(bytes)])),
  });
}

/** @param {Status} status */
function drawStorage({ stored_bytes, checkpointed, checkpointing, audited }) {
  drawFacts("storage", {
    Size: size(stored_bytes),
    Checkpoint: (checkpointing ? "saving; " : "") + whole(checkpointed),
    Audited: audited === null ? "not yet" : whole(audited),
  });
}

/** @param {Status} status */
function describeEngine({ engine, decisions, forfeited, rounds, fallbacks }) {
  if (engine === "racs") return `Nobody hedges. Fallbacks in this epoch: ${fallbacks}.`;
  if (engine === "hotstuff") return "Each leads once a quorum has given up on the one before.";
  if (engine !== "rabia") return "Each proposes if those before it are late.";
  const slots = Math.max(decisions, 1);
  return `All propose at once. ${percent(forfeited / slots)} forfeited, ${(rounds / slots).toFixed(2)} rounds a slot.`;
}

/** @param {Status} status @param {Point[]} points */
function draw(status, points) {
  document.title = `${status.name} · Hedgerow`;
  fill("name", status.name);
  fill("identity", `${status.engine} · epoch ${status.epoch}`);
  if (!status.quorum) fill("state", state("bad", "no quorum"));
  else fill("state", status.ready ? state("good", "ready") : state("warn", "catching up"));
  fill("troubles", ...status.troubles.map((trouble) => html("li", "", trouble)));
  fill("engine-note", describeEngine(status));
  fill("schedule", ...status.schedule.map((name) => html("li", "", name)));
  drawFigures(points);
  drawMembers(status);
  drawLargeCommands(status);
  drawLinks(status);
  drawStorage(status);
  drawMemory(status);
}

watch({ measure, draw, hasRestarted });
