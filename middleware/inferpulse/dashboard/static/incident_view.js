// One incident in full.

import { el } from "./dom.js";
import { eventLine } from "./event_line.js";
import { count, dateAndTime, joined, percent, shortTime, words } from "./format.js";
import { copyable, leadingTo, link } from "./links.js";
import { factList, outcomePill } from "./timeline_view.js";

const LAST_EVENTS = 10;

// `requests` are those of the incident, each as it is best known now.
export function incidentView(incident, requests) {
  const { id, triggers, first_failed_request: first } = incident;
  const isUnclean = incident.cause === "unclean_stop";
  const events = isUnclean ? (incident.events ?? []).slice(-LAST_EVENTS) : triggers;
  const inIncident = (request) => ({ incident: id, request });
  const affected = requests.map((timeline) => {
    const heading = el("span", "subject", el("span", "mono", timeline.id), outcomePill(timeline));
    const labels = joined(
      timeline.client_id && `caller’s request id ${timeline.client_id}`,
      timeline.tenant && `tenant ${timeline.tenant}`,
    );
    const entry = el("button", "entry", heading, el("span", "muted", labels), timeline.explanation);
    return el("li", "", leadingTo(inIncident(timeline.id), entry));
  });
  return [
    el("p", "subject", copyable(id, "the id"), el("span", "pill bad", words(incident.cause))),
    el("p", "explanation", incident.summary),
    factList({
      [isUnclean ? "Last seen running" : "Time"]: dateAndTime(incident.time),
      Node: incident.node,
      Process: `${incident.pid} on ${incident.host}`,
      "First to fail": first ? link(inIncident(first), "mono", first) : null,
      "KV use then": percent(incident.state?.cache.usage_ratio),
    }),
    el("h3", "", describeAffected(incident.in_flight, requests.length)),
    el("ul", "", ...affected),
    el("h3", "", isUnclean ? "The node’s last events" : "What set it off"),
    el("ol", "stacked", ...events.map((event) => eventLine(event, shortTime(event.time)))),
    events.length ? null : el("p", "muted", "None were recorded."),
  ];
}

function describeAffected(inFlight, kept) {
  if (inFlight == null) return `It is not known how many were in flight; ${count(kept)} recorded`;
  const some = inFlight > kept ? `${count(kept)} of ${count(inFlight)}` : count(kept);
  return `Requests that were in flight (${some})`;
}
