// One request in full: where its time went, its facts and its events.

import { drawBars, outcomeTone, phaseLabel, swatch } from "./bars.js";
import { el } from "./dom.js";
import { eventLine } from "./event_line.js";
import { UNKNOWN, count, dateAndTime, duration, joined, percent, plural, words } from "./format.js";
import { phasesOf } from "./request.js";

export function outcomePill({ outcome, reason }) {
  const text = outcome ? joined(words(outcome), reason && words(reason)) : "in flight";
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

export function timelineView(timeline) {
  const { input_tokens: input, cached_tokens: cached, received_at: start } = timeline;
  const cachedShare = cached != null && input ? cached / input : null;
  const events = timeline.events.map((event) =>
    eventLine(event, duration(Math.max(event.time - start, 0))),
  );
  return [
    el("p", "subject", el("span", "mono", timeline.id), outcomePill(timeline)),
    el("p", "explanation", timeline.explanation),
    ...sequences(timeline),
    ...delays(timeline),
    factList({
      "First token": duration(timeline.ttft_s),
      [timeline.outcome ? "Total" : "So far"]: duration(timeline.duration_s),
      Tokens: joined(
        `${count(input)} in`,
        `${count(cached)} cached${cachedShare === null ? "" : ` (${percent(cachedShare)})`}`,
        `${count(timeline.output_tokens)} out`,
      ),
      "Longest gap": optional(timeline.longest_gap_s, duration),
      "GPU time": optional(timeline.gpu_seconds, duration),
      Energy: optional(timeline.energy_joules, (joules) => `${joules.toFixed(1)} J`),
      "Delayed others": optional(timeline.delayed_others_s || null, duration),
      Tenant: timeline.tenant,
      Priority: timeline.priority,
      "Predicted first token": optional(timeline.predicted_ttft_s, duration),
      Targets: optional(timeline.met_targets, (met) =>
        met ? "met" : joined("missed", words(timeline.miss_cause)),
      ),
      Preemptions: count(timeline.preemptions),
      Model: timeline.model ?? UNKNOWN,
      Route: joined(timeline.path, timeline.status_code && `HTTP ${timeline.status_code}`),
      Received: dateAndTime(start),
      "Client’s id": timeline.client_id,
      "Response’s id": timeline.response_id,
      "Not parsed": timeline.unparsed && words(timeline.unparsed),
    }),
    el(
      "h3",
      "",
      joined(
        "Events, by time from arrival",
        timeline.omitted_events && `${plural(timeline.omitted_events, "other")} not kept`,
      ),
    ),
    el("ol", "stacked", ...events),
  ];
}

function optional(value, show) {
  return value == null ? null : show(value);
}

// An incident from an earlier release has no delays.
function delays({ delays, advice }) {
  if (!delays?.length) return [];
  const items = delays.map(({ cause, seconds, request_id, tenant }) =>
    el("li", "", joined(duration(seconds), words(cause), request_id, tenant && `tenant ${tenant}`)),
  );
  const help = advice ? [el("p", "muted", advice)] : [];
  return [el("h3", "", "Time lost"), el("ol", "stacked delays", ...items), ...help];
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
