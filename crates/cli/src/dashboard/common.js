// What both dashboards share. Data enters a page only as text nodes, never as markup.

/** @typedef {{failures: number, buckets: number[]}} Requests */

/**
 * Between two samples; NaN where nothing happened to measure.
 * @typedef {{p50: number, p99: number, failures: number}} Latency
 */

const POLL_MS = 500;
const TIMEOUT_MS = 2000;
const WINDOW_MS = 2000;
const CHART_MS = 60_000;
const FIRST_BUCKET_US = 64;
export const NOTHING = "–";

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
export function latency(from, to) {
  const buckets = to.buckets.map((count, index) => count - from.buckets[index]);
  const failures = to.failures - from.failures;
  return { p50: percentile(buckets, 0.5), p99: percentile(buckets, 0.99), failures };
}

// Formatting

export const whole = new Intl.NumberFormat("en").format;
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

/** @param {number} step @param {string[]} units @returns {(value: number) => string} */
const scaled = (step, units) => (value) => {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  return rounded(value) + units[unit];
};
export const amount = scaled(1000, ["", "k", "M"]);
export const duration = scaled(1000, [" µs", " ms", " s"]);
export const size = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
/** @param {number} share */
export const percent = (share) => `${rounded(100 * share)}%`;

// Drawing

/** @param {string} tag @param {string} classes @param {...(Node | string)} children */
export function html(tag, classes, ...children) {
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
export function fill(id, ...children) {
  patch(/** @type {Node} */ (document.getElementById(id)), html("div", "", ...children));
}

/** The next of 1, 2, 5, 10 and so on, which keeps a scale from twitching. @param {number} value */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/**
 * @template {{at: number}} Point
 * @param {string} id
 * @param {(value: number) => string} format
 * @param {Point[]} points
 * @param {Record<string, (point: Point) => number>} series By label.
 * @param {number} [failures]
 */
export function drawFigure(id, format, points, series, failures) {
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

/** @param {"good" | "warn" | "bad"} tone @param {string} text */
export const state = (tone, text) => html("span", `state ${tone}`, text);

/** @param {string} id @param {Record<string, string>} facts */
export function drawFacts(id, facts) {
  fill(id, ...Object.entries(facts).flatMap(([term, text]) => [html("dt", "", term), html("dd", "", text)]));
}

// Polling

async function ask() {
  try {
    const response = await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

/**
 * Polls `status` for ever, and has it drawn.
 * @template Status, Figures
 * @param {object} page
 * @param {(from: Status, to: Status, seconds: number) => Figures} page.measure
 * @param {(from: Status, to: Status) => boolean} page.hasRestarted
 * @param {(status: Status, points: (Figures & {at: number})[]) => void} page.draw
 */
export function watch({ measure, hasRestarted, draw }) {
  /** Recent ones, with no restart or silence between them. @type {{at: number, status: Status}[]} */
  let samples = [];
  /** @type {(Figures & {at: number})[]} */
  let points = [];

  /** A sample measured against itself is all NaN, which breaks the lines. @param {Status} status */
  function record(status) {
    const [at, previous] = [performance.now(), samples.at(-1)];
    if (previous && hasRestarted(previous.status, status)) samples = [];
    samples = [...samples.filter((sample) => at - sample.at < WINDOW_MS + POLL_MS / 2), { at, status }];
    const figures = measure(samples[0].status, status, (at - samples[0].at) / 1000);
    points = [...points.filter((point) => at - point.at < CHART_MS), { ...figures, at }];
  }

  async function poll() {
    const started = performance.now();
    const status = await ask();
    setTimeout(poll, started + POLL_MS - performance.now());
    document.body.classList.toggle("silent", !status);
    if (status) {
      record(status);
      draw(status, points);
    } else {
      samples = [];
      fill("state", state("bad", "not answering"));
    }
  }

  poll();
}
