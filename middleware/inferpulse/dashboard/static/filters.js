// Which requests the address asks for: as parameters for the node, and as a test of the page's own.

import { FILTERS, view } from "./address.js";

const UNITS = { s: 1, m: 60, h: 3600, d: 86400 };
const UNSUCCESSFUL = ["failed", "cancelled", "timed_out", "rejected", "unfinished"];
// The node has no filter for preemptions, so that one is applied to its answer.
const SHOW = new Map([
  ["in_flight", { outcome: "in_flight", test: (one) => !one.outcome }],
  ["preempted", { test: (one) => one.preemptions > 0 }],
  ["unsuccessful", { outcome: UNSUCCESSFUL, test: (one) => UNSUCCESSFUL.includes(one.outcome) }],
  ["unfinished", { outcome: "unfinished", test: (one) => one.outcome === "unfinished" }],
]);

export const hasRange = () => Boolean(view.since || view.until);
export const isFiltered = () => FILTERS.some((key) => view[key]);
export const keyOf = (names) => JSON.stringify(names.map((name) => view[name]));

// Unix seconds, or NaN. It reads what the node reads: an age, Unix seconds or ISO 8601.
function parseTime(text, now) {
  const age = /^(\d+(?:\.\d+)?)([smhd])$/.exec(text);
  if (age) return Math.max(now - age[1] * UNITS[age[2]], 0);
  if (/^\d{1,11}(\.\d+)?$/.test(text)) return Number(text);
  if (!/^\d{4}-\d\d-\d\d(T|$)/.test(text)) return NaN;
  // In an address, the + of an offset that nobody escaped has become a space.
  const iso = text.replace(" ", "+");
  return Date.parse(/T[\d:.]+$/.test(iso) ? `${iso}Z` : iso) / 1000;
}

export const isoTime = (unix) => new Date(unix * 1000).toISOString().replace(/\.\d+/, "");

// Its ends are null where it is open. With an `error`, there is no range.
export function timeRange(now) {
  const [since, until] = [view.since, view.until].map((end) => (end ? parseTime(end, now) : null));
  const bad = [view.since, view.until].find((end) => end && Number.isNaN(parseTime(end, now)));
  if (bad) return { error: `“${bad}” is not ISO 8601, Unix seconds, or an age such as 2h.` };
  if (until !== null && since >= until) return { error: "The range must end after it starts." };
  return { since, until };
}

export function listingParameters({ since, until }) {
  return {
    since,
    until,
    tenant: view.tenant,
    node: view.runs,
    any_id: view.id,
    session: view.session,
    outcome: SHOW.get(view.show)?.outcome,
    sort: view.order === "slowest" ? "slowest" : "",
  };
}

// `node` is the name of the one that is shown. `listed` has the ids that the node has chosen, by
// rules of its own for long ids and names. No event names a session, so only the node can match one.
export function requestTest({ since, until }, node, listed) {
  const isShown = SHOW.get(view.show)?.test ?? (() => true);
  const hasNames = (one) =>
    !view.session &&
    (!view.tenant || one.tenant === view.tenant) &&
    (!view.runs || (one.node ?? node) === view.runs) &&
    (!view.id || one.hasIdStarting(view.id));
  return (one) =>
    isShown(one) &&
    one.receivedAt >= (since ?? 0) &&
    one.receivedAt < (until ?? Infinity) &&
    (listed.has(one.id) || hasNames(one));
}
