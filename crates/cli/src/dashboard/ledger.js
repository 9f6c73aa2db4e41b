// A validator's dashboard.

import { amount, drawFacts, drawFigure, duration, fill, latency, percent, size, state, watch, whole } from "./common.js";

/**
 * @typedef {object} Status
 * @property {string} name
 * @property {number} validators
 * @property {number} stake_reached
 * @property {Record<string, number>} snow
 * @property {boolean} ready
 * @property {number} accepted
 * @property {number} burnt_satoshis
 * @property {number} pending
 * @property {number} vertices
 * @property {number} vertex_bytes
 * @property {import("./common.js").Requests} decisions
 * @property {number} shelved
 * @property {number} polls
 * @property {number} convincing_polls
 * @property {number} poll_us
 */

/** @param {Status} from @param {Status} to @param {number} seconds */
const measure = (from, to, seconds) => ({
  rate: (to.accepted - from.accepted) / seconds,
  decisions: latency(from.decisions, to.decisions),
  pending: to.pending,
  convincing: (to.convincing_polls - from.convincing_polls) / (to.polls - from.polls),
});

/** @param {Status} status */
function stateOf({ ready, stake_reached, snow }) {
  if (!ready) return state("warn", "bootstrapping");
  return stake_reached * snow.k < snow.alpha_confidence ? state("bad", "too little stake") : state("good", "ready");
}

/** @param {Status} status @param {(ReturnType<typeof measure> & {at: number})[]} points */
function draw(status, points) {
  document.title = `${status.name} · Hedgerow ledger`;
  fill("name", status.name);
  fill("identity", `ledger · ${whole(status.validators)} validators`);
  fill("state", stateOf(status));
  drawFigure("throughput", amount, points, { "payments a second": (point) => point.rate });
  drawFigure("decisions", duration, points, { p50: (it) => it.decisions.p50, p99: (it) => it.decisions.p99 });
  drawFigure("pending", amount, points, { payments: (point) => point.pending });
  drawFigure("polls", percent, points, { "extended a streak": (point) => point.convincing });
  drawFacts("ledger", {
    Accepted: whole(status.accepted),
    Rejected: whole(status.decisions.failures),
    Shelved: whole(status.shelved),
    Burnt: `${whole(status.burnt_satoshis)} satoshis`,
  });
  drawFacts("network", {
    "Stake reached": percent(status.stake_reached),
    "Poll time": duration(status.poll_us),
    Vertices: `${whole(status.vertices)}, of ${size(status.vertex_bytes)}`,
  });
  drawFacts("snow", Object.fromEntries(Object.entries(status.snow).map(([name, value]) => [name, whole(value)])));
}

watch({ measure, draw, hasRestarted: (from, to) => to.polls < from.polls });
