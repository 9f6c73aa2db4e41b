// Polls `status` and draws it. Data enters the page only as text nodes, never as markup.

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

/** @typedef {{failures: number, buckets: number[]}} Requests */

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
 * @property {Requests} writes
 * @property {Requests} reads
 * @property {number} client_commands
 * @property {Member[]} members
 */

/** @typedef {{at: number, status: Status}} Sample */

/**
 * The figures between two samples; NaN where nothing happened to measure.
 * @typedef {{p50: number, p99: number, failures: number}} Latency
 * @typedef {{at: number, rate: number, fast: number, writes: Latency, reads: Latency}} Point
 */

const POLL_MS = 500;
const TIMEOUT_MS = 2000;
const WINDOW_MS = 2000;
const CHART_MS = 60_000;
const FIRST_BUCKET_US = 64;
const NOTHING = "–";

/** Recent samples, with no restart or silence between them. @type {Sample[]} */
let samples = [];
/** @type {Point[]} */
let points = [];

// Measuring

/** @param {number[]} buckets @param {number} share */
function percentile(buckets, share) {
  let rank = share * buckets.reduce((sum, count) => sum + count, 0);
  for (const [index, count] of buckets.entries()) {
    if (count > 0 && rank <= count) {
      const high = FIRST_BUCKET_US * 2 ** index;
      const low = index === 0 ? 0 : high / 2;
      return index === buckets.length - 1 ? low : low + ((high - low) * rank) / count;
    }
    rank -= count;
  }
  return NaN;
}

/** @param {Requests} from @param {Requests} to @returns {Latency} */
function latency(from, to) {
  const buckets = to.buckets.map((count, index) => count - from.buckets[index]);
  const failures = to.failures - from.failures;
  return { p50: percentile(buckets, 0.5), p99: percentile(buckets, 0.99), failures };
}

/** @param {Sample} first @param {Sample} last @returns {Point} */
function measure({ at: start, status: from }, { at, status: to }) {
  const decisions = to.decisions - from.decisions;
  const isComparable = to.epoch === from.epoch && decisions > 0;
  return {
    at,
    rate: (1000 * (to.client_commands - from.client_commands)) / (at - start),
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

/** A sample measured against itself is all NaN, which breaks the lines. @param {Sample} sample */
function record(sample) {
  const previous = samples.at(-1);
  if (previous && hasRestarted(previous.status, sample.status)) samples = [];
  samples = [...samples.filter(({ at }) => sample.at - at < WINDOW_MS + POLL_MS / 2), sample];
  points = [...points.filter(({ at }) => sample.at - at < CHART_MS), measure(samples[0], sample)];
}

// Formatting

const whole = new Intl.NumberFormat("en").format;
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

/** @param {number} step @param {string[]} units @returns {(value: number) => string} */
const scaled = (step, units) => (value) => {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  return rounded(value) + units[unit];
};
const amount = scaled(1000, ["", "k", "M"]);
const duration = scaled(1000, [" µs", " ms", " s"]);
const size = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
/** @param {number} share */
const percent = (share) => `${rounded(100 * share)}%`;

// Drawing

/** @param {string} tag @param {string} classes @param {...(Node | string)} children */
function html(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  node.append(...children);
  return node;
}

/** @param {string} tag @param {Record<string, string>} attributes @param {...Node} children */
function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Replaces only what differs, so that a selection survives. @param {Node} old @param {Node} next */
function patch(old, next) {
  const children = [...next.childNodes];
  while (old.childNodes.length > children.length) old.lastChild?.remove();
  for (const [index, child] of children.entries()) {
    const present = old.childNodes[index];
    if (!present) old.appendChild(child);
    else if (present.cloneNode().isEqualNode(child.cloneNode())) patch(present, child);
    else present.replaceWith(child);
  }
}

/** @param {string} id @param {...(Node | string)} children */
function fill(id, ...children) {
  patch(/** @type {Node} */ (document.getElementById(id)), html("div", "", ...children));
}

/** The next of 1, 2, 5, 10 and so on, which keeps a scale from twitching. @param {number} value */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/**
 * @param {string} id
 * @param {(value: number) => string} format
 * @param {Record<string, (point: Point) => number>} series By label.
 * @param {number} [failures]
 */
function drawFigure(id, format, series, failures) {
  const latest = points[points.length - 1];
  const picks = Object.values(series);
  const known = picks.flatMap((pick) => points.map(pick)).filter(isFinite);
  const top = ceiling(Math.max(1, ...known));
  const values = Object.entries(series).map(([label, pick], index) => {
    const text = isFinite(pick(latest)) ? format(pick(latest)) : NOTHING;
    return html("p", `line-${index}`, html("b", "", text), html("small", "", label));
  });
  const lines = picks.map((pick, index) => {
    const steps = points.map((point, place) => {
      if (!isFinite(pick(point))) return "";
      const x = 100 * (1 - (latest.at - point.at) / CHART_MS);
      const to = `${x.toFixed(2)} ${(100 * (1 - pick(point) / top)).toFixed(2)}`;
      // `h0` leaves a dot where a point stands alone.
      return place > 0 && isFinite(pick(points[place - 1])) ? `L${to}` : `M${to}h0`;
    });
    return svg("path", { class: `line-${index}`, d: steps.join("") });
  });
  const failed = html("small", "bad", failures ? `${whole(failures)} failed` : "");
  fill(
    id,
    html("div", "values", ...values),
    html("div", "scale", failed, html("small", "", known.length ? format(top) : NOTHING)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, ...lines),
  );
}

function drawFigures() {
  drawFigure("throughput", amount, { "commands a second": (point) => point.rate });
  for (const kind of /** @type {const} */ (["writes", "reads"])) {
    const { failures } = points[points.length - 1][kind];
    drawFigure(kind, duration, { p50: (point) => point[kind].p50, p99: (point) => point[kind].p99 }, failures);
  }
  drawFigure("fast", percent, { "of slots took one round": (point) => point.fast });
}

/** @param {"good" | "warn" | "bad"} tone @param {string} text */
const state = (tone, text) => html("span", `state ${tone}`, text);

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
function drawStorage({ stored_bytes, checkpointed, checkpointing, audited }) {
  const facts = Object.entries({
    Size: size(stored_bytes),
    Checkpoint: (checkpointing ? "saving; " : "") + whole(checkpointed),
    Audited: audited === null ? "not yet" : whole(audited),
  });
  fill("storage", ...facts.flatMap(([term, text]) => [html("dt", "", term), html("dd", "", text)]));
}

/** @param {Status} status */
function describeEngine({ engine, decisions, forfeited, rounds, fallbacks }) {
  if (engine === "racs") return `Nobody hedges. Fallbacks in this epoch: ${fallbacks}.`;
  if (engine === "hotstuff") return "Each leads once a quorum has given up on the one before.";
  if (engine !== "rabia") return "Each proposes if those before it are late.";
  const slots = Math.max(decisions, 1);
  return `All propose at once. ${percent(forfeited / slots)} forfeited, ${(rounds / slots).toFixed(2)} rounds a slot.`;
}

/** @param {Status} status */
function draw(status) {
  document.title = `${status.name} · Hedgerow`;
  fill("name", status.name);
  fill("identity", `${status.engine} · epoch ${status.epoch}`);
  if (!status.quorum) fill("state", state("bad", "no quorum"));
  else fill("state", status.ready ? state("good", "ready") : state("warn", "catching up"));
  fill("troubles", ...status.troubles.map((trouble) => html("li", "", trouble)));
  fill("engine-note", describeEngine(status));
  fill("schedule", ...status.schedule.map((name) => html("li", "", name)));
  drawFigures();
  drawMembers(status);
  drawLinks(status);
  drawStorage(status);
}

// Polling

/** @returns {Promise<Status | null>} */
async function ask() {
  try {
    const response = await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const started = performance.now();
  const status = await ask();
  setTimeout(poll, started + POLL_MS - performance.now());
  document.body.classList.toggle("silent", !status);
  if (status) {
    record({ at: performance.now(), status });
    draw(status);
  } else {
    samples = [];
    fill("state", state("bad", "not answering"));
  }
}

poll();
