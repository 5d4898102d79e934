// Capacity and totals, as a row of figures.

import { byId, el, percentWidth, setList } from "./dom.js";
import { UNKNOWN, count, joined, percent, plural, words } from "./format.js";
import { attainmentTone } from "./tenants.js";

const RESOURCES = { requests: "request slots", batch_slots: "batch slots", kv_cache: "KV cache" };
const UNSUCCESSFUL = ["failed", "timed_out", "rejected", "cancelled"];

export function drawTiles(state) {
  const tiles = [headroom, inFlight, freeSlots, onTarget, completed, unsuccessful, preemptions]
    .map((tile) => tile(state))
    .filter(Boolean);
  setList(byId("tiles"), tiles, ({ title, value, note, meter, tone = "" }) => {
    const figure = el("strong", `value ${value === UNKNOWN ? "muted" : tone}`, value);
    const tile = el(
      "article",
      "card tile",
      el("h2", "", title),
      figure,
      el("p", "muted note", note),
    );
    if (meter != null) {
      const fill = el("span", tone);
      fill.style.width = percentWidth(meter);
      figure.append(el("span", "meter", fill));
    }
    return tile;
  });
}

function headroom({ capacity: { headroom, limited_by }, node: { status } }) {
  const title = "Headroom";
  // With no limit to measure against, the node advertises 1, which is not a measurement.
  if (status === "accepting" && !limited_by)
    return { title, value: UNKNOWN, note: "no limit or load reading" };
  return {
    title,
    value: percent(headroom),
    meter: headroom,
    tone: headroom < 0.05 ? "bad" : headroom <= 0.25 ? "warn" : "good",
    note:
      status === "accepting"
        ? `limited by ${RESOURCES[limited_by] ?? limited_by}`
        : `lowered while ${status}`,
  };
}

function inFlight({ in_flight, engine, capacity }) {
  const note = joined(
    engine.running != null && `${count(engine.running)} running`,
    engine.waiting != null && `${count(engine.waiting)} waiting`,
    capacity.queued > 0 && `${count(capacity.queued)} in admission`,
  );
  return { title: "In flight", value: count(in_flight), note: note || "engine load unknown" };
}

function freeSlots({ capacity, engine }) {
  const batch = capacity.free_batch_slots;
  const sessions =
    capacity.free_sessions != null &&
    `KV room for ${plural(capacity.free_sessions, "full context")}`;
  if (capacity.max_concurrent != null) {
    const value = `${count(capacity.free_requests)} of ${count(capacity.max_concurrent)}`;
    return {
      title: "Free request slots",
      value,
      note: joined(batch != null && `${count(batch)} batch slots`, sessions),
    };
  }
  const value = batch == null ? UNKNOWN : `${count(batch)} of ${count(engine.batch_slots)}`;
  return { title: "Free batch slots", value, note: sessions || "no limit on requests" };
}

function onTarget({ targets }) {
  const ratio = targets?.attainment_ratio;
  if (ratio == null) return null;
  const [most] = targets.misses;
  return {
    title: "On target, last 5 min",
    value: percent(ratio),
    meter: ratio,
    tone: attainmentTone(ratio),
    note: joined(
      `goodput ${targets.goodput_requests_per_s.toFixed(1)}/s`,
      most && `most misses: ${words(most.cause)}`,
    ),
  };
}

function completed({ totals }) {
  return {
    title: "Completed",
    value: count(totals.completed),
    note: `of ${count(totals.received)} received`,
  };
}

function unsuccessful({ totals }) {
  const seen = UNSUCCESSFUL.filter((outcome) => totals[outcome]);
  return {
    title: "Unsuccessful",
    value: count(seen.reduce((sum, outcome) => sum + totals[outcome], 0)),
    tone: totals.failed || totals.timed_out ? "bad" : "",
    note:
      joined(...seen.map((outcome) => `${count(totals[outcome])} ${words(outcome)}`)) ||
      "since the start",
  };
}

function preemptions({ cache }) {
  const note = cache.preemptions == null ? "no engine has reported" : "since the start";
  return { title: "Preemptions", value: count(cache.preemptions), note };
}
