// The time that a request lost, on its waterfall. Each delay leads to its culprit, if it has one.

import { place } from "./bars.js";
import { el } from "./dom.js";
import { duration, joined, words } from "./format.js";
import { leadingTo, requestLink, tenantLink, toRequest } from "./links.js";

const MARKS_IN_A_ROW = 4;
const CAUSES = new Map([
  ["other_prefill", "another prompt"],
  ["batch_full", "a full batch"],
  ["kv_full", "a full KV cache"],
  ["cache_evicted", "a cache eviction"],
  ["admission", "admission"],
  ["preempted", "preemption"],
  ["engine_pause", "an engine pause"],
  ["server_busy", "a busy server"],
  ["gpu_throttled", "GPU throttling"],
  ["slow_client", "a slow client"],
  ["unexplained", "an unknown cause"],
]);
// How a delay's tenant is to blame, unless it is by holding most of something.
const BLAME = new Map([
  ["other_prefill", "tenant"],
  ["cache_evicted", "pushed out by tenant"],
]);

export const isEviction = ({ cause }) => cause === "cache_evicted";
export const causeLabel = (cause) => CAUSES.get(cause) ?? words(cause);

const lostTo = ({ seconds, cause }) => `${duration(seconds)} to ${causeLabel(cause)}`;

// A delay is the sum of its parts, and only the start of the first is known.
function mark(delay, offset, span) {
  const { request_id: id, tenant } = delay;
  const node = place(el("i", "delay"), offset + delay.start_s, delay.seconds, span);
  node.title = joined(`Lost ${lostTo(delay)}`, id, tenant && `tenant ${tenant}`);
  node.classList.toggle("evicted", isEviction(delay));
  if (!id && !tenant) return node;
  node.classList.add("caused");
  return leadingTo(id ? toRequest(id) : { tenant }, node);
}

// For a row of the list, whose request arrived `offset` seconds into the scale.
export function delayMarks(delays, offset, span) {
  return delays.slice(0, MARKS_IN_A_ROW).map((delay) => mark(delay, offset, span));
}

// An incident from an earlier release has no delays.
export function delayLanes({ delays, duration_s: total }) {
  if (!delays?.length) return null;
  const lanes = delays.map((delay) => {
    const { request_id: id, tenant, cause } = delay;
    const whose = BLAME.get(cause) ?? "held most by tenant";
    const culprit = [
      ...(id ? [" · ", requestLink(id)] : []),
      ...(tenant ? [` · ${whose} `, tenantLink(tenant)] : []),
    ];
    const lane = el("div", "lane", mark(delay, 0, total || 1));
    return el("li", "", el("p", "", lostTo(delay), ...culprit), lane);
  });
  return el(
    "div",
    "lost",
    el("h3", "", "Time lost"),
    el("ol", "delays", ...lanes),
    el("p", "muted note", "A bar starts where its loss began, and sums its parts."),
  );
}
