// One request in full: where its time went, its facts and its events.

import { drawBars, outcomeTone, phaseLabel, swatch } from "./bars.js";
import { promptCache } from "./cache_counts.js";
import { delayLanes } from "./delays.js";
import { el } from "./dom.js";
import { eventLine } from "./event_line.js";
import {
  UNKNOWN,
  count,
  dateAndTime,
  duration,
  energy,
  joined,
  percent,
  plural,
  shortTime,
  words,
} from "./format.js";
import { copyable, link, tenantLink, toRequest } from "./links.js";
import { outcomeOf, phasesOf } from "./request.js";

// `isRecord` is for a timeline from a file, which cannot say what has happened since.
export function outcomePill(timeline) {
  const { reason, isRecord } = timeline;
  const outcome = outcomeOf(timeline);
  const unknown = isRecord ? "last seen in flight" : "in flight";
  const text = outcome ? joined(words(outcome), reason && words(reason)) : unknown;
  return el("span", `pill ${outcomeTone(outcome)}`, text);
}

export function factList(facts) {
  const entries = Object.entries(facts).filter(([, value]) => value != null);
  return el(
    "dl",
    "facts",
    ...entries.flatMap(([name, value]) => [el("dt", "", name), el("dd", "", value)]),
  );
}

// `attempts` is the node's listing of the requests that share an id with it, or null.
export function timelineView(timeline, attempts) {
  const { input_tokens: input, cached_tokens: cached, received_at: start } = timeline;
  const cachedShare = cached != null && input ? cached / input : null;
  const omitted = timeline.omitted_events && `${plural(timeline.omitted_events, "other")} not kept`;
  const isOver = timeline.unfinished || timeline.isRecord;
  const events = timeline.events.map((event) =>
    eventLine(event, duration(Math.max(event.time - start, 0))),
  );
  return [
    el("p", "subject", copyable(timeline.id, "the id"), outcomePill(timeline)),
    el("p", "explanation", timeline.explanation),
    el("div", "sequences", ...sequences(timeline)),
    delayLanes(timeline) ?? el("div"),
    promptCache(timeline) ?? el("div"),
    el("p", "advice", timeline.advice),
    attemptList(timeline, attempts) ?? el("div"),
    factList({
      "First token": duration(timeline.ttft_s),
      "Time per token": optional(timeline.time_per_output_token_s, duration),
      [timeline.outcome ? "Total" : isOver ? "Last seen after" : "So far"]: duration(
        timeline.duration_s,
      ),
      Tokens: joined(
        `${count(input)} in`,
        `${count(cached)} cached${cachedShare === null ? "" : ` (${percent(cachedShare)})`}`,
        `${count(timeline.output_tokens)} out`,
      ),
      "Longest gap": optional(timeline.longest_gap_s, duration),
      "GPU time": optional(timeline.gpu_seconds, duration),
      Energy: optional(timeline.energy_joules, energy),
      "Delayed others": optional(timeline.delayed_others_s || null, duration),
      Tenant: optional(timeline.tenant, tenantLink),
      Session: optional(timeline.session, (session) => listLink({ session }, session)),
      Priority: timeline.priority,
      "Predicted first token": optional(timeline.predicted_ttft_s, duration),
      Targets: optional(timeline.met_targets, (met) =>
        met ? "met" : joined("missed", words(timeline.miss_cause)),
      ),
      Preemptions: count(timeline.preemptions),
      Model: timeline.model ?? UNKNOWN,
      Route: joined(timeline.path, timeline.status_code && `HTTP ${timeline.status_code}`),
      Received: dateAndTime(start),
      Node: timeline.node,
      "Caller’s request id": optional(timeline.client_id, (id) =>
        copyable(id, "the caller’s request id"),
      ),
      "Response’s id": optional(timeline.response_id, (id) => copyable(id, "the response’s id")),
      "Not parsed": timeline.unparsed && words(timeline.unparsed),
    }),
    el(
      "h3",
      "",
      events.length ? joined("Events, by time from arrival", omitted) : "Its events were not kept",
    ),
    el("ol", "stacked", ...events),
  ];
}

function optional(value, show) {
  return value == null ? null : show(value);
}

// It drops the filters that could hide some of the requests.
function listLink(filter, text) {
  const everything = { id: "", session: "", show: "", tenant: "", since: "", until: "" };
  return link({ ...everything, ...filter }, "", text);
}

function attemptList(timeline, attempts) {
  if (!(attempts?.matched > 1)) return null;
  const { anyId, matched, requests } = attempts;
  const which = anyId === timeline.client_id ? "caller’s request id" : "response’s id";
  const items = requests.map((one) => {
    const isThis = one.id === timeline.id;
    const id = isThis ? el("strong", "mono", one.id) : link(toRequest(one.id), "mono", one.id);
    const when = el("span", "muted", shortTime(one.received_at));
    return el("li", "subject", id, when, outcomePill(isThis ? timeline : one));
  });
  const all = listLink({ id: anyId }, "List them all");
  return el(
    "div",
    "attempts",
    el("h3", "", `${count(matched)} requests have this ${which}`),
    el("ol", "", ...items),
    matched > requests.length ? all : null,
  );
}

function sequences(timeline) {
  const indexes = [...new Set(timeline.phases.map(({ index }) => index))].filter(
    (index) => index != null,
  );
  const start = timeline.received_at;
  const end = start + timeline.duration_s;
  return (indexes.length ? indexes : [null]).map((index) => {
    const phases = phasesOf(timeline, index);
    const track = el("div", "track large");
    drawBars(track, { phases, start, end }, start, timeline.duration_s || 1);
    const spent = new Map();
    for (const phase of phases)
      spent.set(phase.name, (spent.get(phase.name) ?? 0) + (phase.end ?? end) - phase.start);
    const totals = [...spent].map(([name, time]) =>
      el("span", "", swatch(name), `${phaseLabel(name)} ${duration(time)}`),
    );
    const title = indexes.length > 1 ? el("h3", "", `Sequence ${index}`) : null;
    return el("div", "sequence", title, track, el("p", "spent", ...totals));
  });
}
